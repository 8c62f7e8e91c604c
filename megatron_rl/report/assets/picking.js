// Finds the point that a reader means, where one pixel may hold dozens of steps of several runs.

const SPIKE_PIXELS = 12; // A marked spike or a cross this near wins, as no finger is more exact.
const STEEP_PIXELS = 3;

/**
 * `lines` are lists of points with `x` and `y` in pixels, and `marks` are points that stand out.
 * A point with `isHidden` lies outside the zoom, and only lends its line.
 */
function nearestPoint(place, lines, marks) {
  const away = (point) => Math.hypot(point.x - place.x, point.y - place.y);
  const mark = least(marks.filter((point) => !point.isHidden), away);
  const stretch = least(lines.flatMap(stretchesOf), ({ from, to }) => away(nearestOn(from, to, place)));
  if (!stretch) return mark;
  const point = endOf(stretch, place);
  // Where points lie far apart, a tap right on one must not go to a mark beside it.
  const isExact = stretch.to.x - stretch.from.x >= STEEP_PIXELS && mark && away(point) < away(mark);
  const reach = Math.max(SPIKE_PIXELS, away(nearestOn(stretch.from, stretch.to, place)));
  return mark && away(mark) <= reach && !isExact ? mark : point;
}

function stretchesOf(line) {
  const stretches = line.map((to, at) => ({ from: line[at - 1] ?? to, to, line, at }));
  return stretches.filter(({ from, to }) => !from.isHidden || !to.isHidden);
}

/** The whole side of a spike stands for its tip, which is the end further from its neighbours. */
function endOf({ from, to, line, at }, place) {
  const ends = [from, to].filter((point) => !point.isHidden);
  if (to.x - from.x >= STEEP_PIXELS) return least(ends, (point) => Math.abs(point.x - place.x));
  const around = line.slice(Math.max(at - 5, 0), at + 5).map(({ y }) => y).sort((a, b) => a - b);
  const exact = ends.find((point) => Math.abs(point.y - place.y) < 1);
  return exact ?? least(ends, (point) => -Math.abs(point.y - around[around.length >> 1]));
}

function nearestOn(from, to, place) {
  const [dx, dy] = [to.x - from.x, to.y - from.y];
  const along = ((place.x - from.x) * dx + (place.y - from.y) * dy) / (dx * dx + dy * dy || 1);
  const share = Math.min(Math.max(along, 0), 1);
  return { x: from.x + share * dx, y: from.y + share * dy };
}

/** Of equal ones the last wins, since it is drawn on top. */
function least(items, measure) {
  let [best, size] = [null, Infinity];
  for (const item of items) {
    const own = measure(item);
    if (own <= size) [best, size] = [item, own];
  }
  return best;
}
