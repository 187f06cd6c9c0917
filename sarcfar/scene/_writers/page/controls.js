// The commands, their buttons and keys, and the page's initialization.

function decideSelected(decision) {
  if (!selected || selected.isUnseen) return;
  const index = listedShips.indexOf(selected);
  applyDecisions([[selected.id, decision]]);
  refreshList(listedShips[index + 1] ?? selected);
}

function undoLastStep() {
  const id = revertLastStep();
  showMessage("");
  refreshList(getAllShips().find((ship) => ship.id === id) ?? selected);
}

const isAddMode = () => getElement("add").ariaPressed === "true";

function setAddMode(isEnabled) {
  getElement("add").ariaPressed = isEnabled;
  canvas.classList.toggle("add-mode", isEnabled);
}

function addShip(pixel) {
  const ship = getAddedShip(formatAddedId(view.scene, pixel));
  applyDecisions([[ship.id, "accepted"]]);
  setAddMode(false);
  if (!createFilter()(ship)) getElement("filters").reset();
  refreshList(ship);
}

// A command has a `button` id, `keys`, or both. One that `isEdit` ignores a double click's second click and a
// held key's repeats, which would otherwise apply to the next ship.
const COMMANDS = [
  { button: "keep", keys: ["k"], isEdit: true, run: () => decideSelected("accepted") },
  { button: "reject", keys: ["r"], isEdit: true, run: () => decideSelected("rejected") },
  { button: "undo", keys: ["u"], isEdit: true, run: undoLastStep },
  { button: "add", keys: ["a"], isEdit: true, run: () => setAddMode(!isAddMode()) },
  { keys: ["escape"], run: () => setAddMode(false) },
  { keys: ["h"], run: () => getElement("chip").classList.toggle("box-hidden") },
  { button: "zoom-in", keys: ["+", "="], run: () => zoomView(2) },
  { button: "zoom-out", keys: ["-"], run: () => zoomView(0.5) },
  { button: "zoom-fit", keys: ["f"], run: fitView },
  { button: "zoom-selection", keys: ["z"], run: zoomToSelection },
  { button: "previous-scene", keys: ["p"], run: () => selectScene(scenes.indexOf(view.scene) - 1) },
  { button: "next-scene", keys: ["n"], run: () => selectScene(scenes.indexOf(view.scene) + 1) },
  { keys: ["arrowdown"], run: () => moveSelection(1) },
  { keys: ["arrowup"], run: () => moveSelection(-1) },
  { keys: ["pagedown"], run: () => moveSelection(10) },
  { keys: ["pageup"], run: () => moveSelection(-10) },
  { keys: ["home"], run: () => moveSelection(-Infinity) },
  { keys: ["end"], run: () => moveSelection(Infinity) },
  { button: "save-review", run: saveReview },
  { button: "load-review", run: () => getElement("review-file").click() },
  { button: "export-csv", run: exportCsv },
  { button: "export-geojson", run: exportGeoJson },
];

for (const { button, isEdit, run } of COMMANDS.filter((command) => command.button)) {
  getElement(button).onclick = (event) => {
    if (!(isEdit && event.detail > 1)) run();
  };
}

document.onkeydown = (event) => {
  const { target, key, repeat } = event;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (target.matches("input")) {
    if (key === "Enter") getElement("list").focus();
    return;
  }
  // A held Enter would click the focused button repeatedly.
  if (key === "Enter" && repeat) event.preventDefault();
  // A focused menu keeps its navigation keys.
  if (target.matches("select") && key.length > 1) return;
  const command = COMMANDS.find(({ keys }) => keys?.includes(key.toLowerCase()));
  if (!command) return;
  event.preventDefault();
  if (!(command.isEdit && repeat)) command.run();
};

getElement("filters").onsubmit = (event) => event.preventDefault();
getElement("filters").oninput = () => {
  refreshList();
  if (!selected) selectShip(listedShips[0]);
};
getElement("scene").onchange = (event) => selectScene(event.target.selectedIndex);
getElement("review-file").onchange = async ({ target }) => {
  if (target.files.length) await loadReview(target.files[0]);
  // Clearing the value lets the same file be loaded again.
  target.value = "";
};
getElement("list").onscroll = drawRows;
new ResizeObserver(drawRows).observe(getElement("list"));
new ResizeObserver(resizeView).observe(canvas);

const scheduleListRefresh = throttleToFrame(() => refreshList());
window.onstorage = ({ key, newValue }) => {
  if (key === null) loadDecisions();
  else readStorageEntry(key, newValue);
  scheduleListRefresh();
};

document.title = getElement("title").textContent = `${data.name}: ${formatCount(detectedShips.length, "detection")}`;
for (const element of document.querySelectorAll(".ais")) element.hidden = !hasAis;
for (const failure of data.runMetadata.failed) showError(`Not searched: ${failure.error}`);
createHeadings();
createSceneMenu();
resizeView();
loadDecisions();
refreshList(null);
const initialShip = listedShips.find((ship) => getStatus(ship) === "unreviewed") ?? listedShips[0];
if (initialShip) selectShip(initialShip);
else selectScene(0);
