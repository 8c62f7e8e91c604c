// A zoom and a jump to the samples are entries of the browser's history, so Back undoes them.

const currentView = () => ({ zoom: zoomedSteps, samples: sampleChoice() });

function startHistory() {
  // A link within the page makes an entry with no state, and changes nothing else.
  const restore = () => (history.state ? showView(history.state) : rememberView());
  addEventListener("popstate", restore);
  restore();
}

function showView({ zoom, samples }) {
  setZoom(zoom);
  chooseSamples(samples);
}

function rememberView() {
  history.replaceState(currentView(), "");
}

/** The entry is made before the change, so that the browser keeps the place that was scrolled to. */
function navigate(change) {
  history.pushState(currentView(), "");
  change();
  rememberView();
}
