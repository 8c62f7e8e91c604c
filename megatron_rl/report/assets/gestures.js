// A mouse, a finger and a pen work alike on a plot: a drag across it zooms, and a tap picks a point.
// The browser keeps a finger's upward swipe for scrolling, and cancels the pointer when it takes it.

const DOUBLE_TAP_MS = 300;
const LONGEST_TAP_PIXELS = 8;

/** Each action takes positions in pixels from the corner of `target`. */
function onGestures(target, { hover, leave, tap, doubleTap, drag }) {
  const band = element("div.band");
  let start = null;
  let hasMoved = false;
  let waitingTap = null;

  const position = (event) => {
    const { left, top } = target.getBoundingClientRect();
    return { x: event.clientX - left, y: event.clientY - top };
  };
  const isDrag = (end) => Math.abs(end.x - start.x) > LONGEST_TAP_PIXELS;
  const follow = (event) => {
    const end = position(event);
    hasMoved ||= Math.hypot(end.x - start.x, end.y - start.y) > LONGEST_TAP_PIXELS;
    return end;
  };
  const cancel = () => {
    start = null;
    band.remove();
    leave();
  };

  target.addEventListener("pointerdown", (event) => {
    if (!event.isPrimary || event.button) return cancel();
    [start, hasMoved] = [position(event), false];
    target.setPointerCapture(event.pointerId);
    hover(start);
  });
  target.addEventListener("pointermove", (event) => {
    if (!start) return event.pointerType === "touch" || hover(position(event));
    const end = follow(event);
    if (hasMoved) leave();
    if (!isDrag(end)) return band.remove();
    const [left, right] = [Math.max(Math.min(start.x, end.x), 0), Math.min(Math.max(start.x, end.x), target.clientWidth)];
    Object.assign(band.style, { left: `${left}px`, width: `${right - left}px` });
    target.append(band);
  });
  target.addEventListener("pointerup", (event) => {
    if (!start) return;
    const [from, end] = [start, follow(event)];
    const hasDragged = isDrag(end);
    cancel();
    if (hasDragged) drag(from.x, end.x);
    else if (!hasMoved) countTap(from);
  });
  // Or the browser takes a quick drag for a fling, and spends the next tap on stopping that.
  const keepDrag = (event) => band.isConnected && event.cancelable && event.preventDefault();
  target.addEventListener("touchmove", keepDrag, { passive: false });
  target.addEventListener("pointercancel", cancel);
  target.addEventListener("pointerleave", leave);

  /** A tap may scroll the page away, so it waits until it cannot be half of a double tap. */
  function countTap(place) {
    if (waitingTap) {
      clearTimeout(waitingTap);
      waitingTap = null;
      return doubleTap();
    }
    waitingTap = setTimeout(() => {
      waitingTap = null;
      tap(place);
    }, DOUBLE_TAP_MS);
  }
}
