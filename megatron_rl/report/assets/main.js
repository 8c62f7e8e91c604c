// Fills the page. The plots come last, once the rest has settled the page's width.

showOverview();
showSamples();
showSettings();
startPlots();
showCurves();
showTimings();
startHistory();
