"""A page in Chromium, and a hand that works it with a mouse or a finger."""

from dataclasses import dataclass, field
from functools import cached_property

from playwright.sync_api import Page

# The corners of an SVG path, in the window's pixels.
CORNERS = """path => path.getAttribute("d").match(/[^ML,]+,[^ML,]+/g).map(corner => {
    const point = new DOMPoint(...corner.split(",")).matrixTransform(path.getScreenCTM());
    return [point.x, point.y];
})"""


@dataclass
class Tab:
    page: Page
    requests: list = field(default_factory=list)
    errors: list = field(default_factory=list)

    def texts(self, selector):
        return self.page.locator(selector).all_text_contents()

    def plot(self, key):
        return self.page.locator(f'.chart[data-key="{key}"] .plot')

    def middle_of(self, locator):
        locator.evaluate("part => part.closest('.plot').scrollIntoView({block: 'center'})")
        box = locator.bounding_box()
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    def corners_of(self, line):
        self.middle_of(line)
        return line.evaluate(CORNERS)

    def point_at(self, locator):
        """Moves the mouse there. A plot takes the events of its points."""
        place = self.middle_of(locator)
        self.page.mouse.move(*place)
        return place

    def ticks(self, key, axis):
        texts = self.plot(key).locator(f".{axis}tick").all_text_contents()
        return [float(text.replace("\N{MINUS SIGN}", "-")) for text in texts]

    def planted_elements(self):
        return self.page.locator("main :is(script, img, a)").count()

    def scrolled(self):
        return self.page.evaluate("scrollY")

    def stop_clock(self):
        """A busy machine then cannot pull two taps apart, and a test can outwait any timer."""
        self.page.clock.pause_at("2100-01-01")

    def pass_time(self):
        self.page.clock.run_for(1000)

    def touch(self, start, by=(0, 0), moves=0):
        """Goes through Chromium's own input, which decides what scrolls and what the page gets."""
        shares = [move / max(moves, 1) for move in range(moves + 1)]
        for share in shares:
            point = {"x": start[0] + share * by[0], "y": start[1] + share * by[1]}
            self._send_touch("touchMove" if share else "touchStart", [point])
        self._send_touch("touchEnd", [])

    def _send_touch(self, kind, points):
        self._devtools.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

    @cached_property
    def _devtools(self):
        return self.page.context.new_cdp_session(self.page)
