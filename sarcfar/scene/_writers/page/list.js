// The list of ships: filtering, sorting and selection. It is virtualized, so only the visible rows are in the DOM.

const ROW_HEIGHT = 52;
const SEARCH_COLUMNS = ["file", "flags", "label", "mmsi", "imo", "vessel_name", "vessel_type"];

let listedShips = [];
// A listed ship, an undetected AIS ship, or null.
let selected = null;

const getLength = ({ cells }) => cells.length_m ?? cells.length_px;
const getLengthUnit = ({ cells }) => (cells.length_m === null ? " px" : " m");
const formatConfidence = ({ cells }) => formatFixed(cells.confidence, 2);
const formatLength = (ship) => formatFixed(getLength(ship), 0, getLengthUnit(ship));
// Rejection flags come first, since the column may truncate the text.
const formatFlags = (ship) => getFlags(ship).sort((a, b) => isRejectionFlag(b) - isRejectionFlag(a)).join(", ");
const getAisLabel = ({ cells }) => (cells.dark ? "dark" : (cells.vessel_name ?? cells.mmsi?.toString() ?? "unknown"));

const COLUMNS = [
  { heading: "Order", getValue: (ship) => ship.index },
  { heading: "Status", getValue: getStatus, getText: (ship) => STATUS_LABELS[getStatus(ship)], getClassName: getStatus },
  { heading: "Confidence", getValue: ({ cells }) => cells.confidence, getText: formatConfidence },
  { heading: "Length", getValue: getLength, getText: formatLength },
  { heading: "Contrast", getValue: ({ cells }) => cells.contrast_db, getText: ({ cells }) => formatFixed(cells.contrast_db, 1, " dB") },
  { heading: "Flags", getValue: ({ cells }) => cells.flags || null, getText: formatFlags },
  hasAis
    ? { heading: "AIS", getValue: getAisLabel, getText: getAisLabel, getClassName: ({ cells }) => (cells.dark ? "dark" : "") }
    : { heading: "File", getValue: ({ cells }) => cells.file, getText: ({ scene }) => scene.shortName },
];
const sortOrder = { column: COLUMNS[0], sign: 1 };

function compareShips(a, b) {
  const [first, second] = [sortOrder.column.getValue(a), sortOrder.column.getValue(b)];
  if (first === null || second === null) return (first === null) - (second === null);
  return sortOrder.sign * ((first > second) - (first < second));
}

// A phrase must occur within one column. An id matches only in full, because its digest contains arbitrary digits.
function matchesPhrase(ship, phrase) {
  ship.searchText ??= SEARCH_COLUMNS.map((name) => ship.cells[name]).join("\n").toLowerCase().replace(/ +/g, " ");
  return ship.id === phrase || ship.searchText.includes(phrase);
}

function matchesCategory(ship, category) {
  if (category === "dark" || category === "matched") return ship.cells.dark === (category === "dark");
  if (category === "unknown") return ship.cells.dark === null;
  return category === "all" || category === getStatus(ship);
}

// The limits apply to the displayed, rounded text. A ship without the value passes, since NaN is not below a limit.
const isBelowLimit = (ship, format, limit) => limit > 0 && parseFloat(format(ship)) < limit;

function createFilter() {
  const query = getElement("search").value.toLowerCase().replace(/\s+/g, " ");
  const phrases = query.split(",").map((phrase) => phrase.trim()).filter(Boolean);
  const category = getElement("status-filter").value;
  const [minConfidence, minLength] = ["min-confidence", "min-length"].map((id) => Number(getElement(id).value));
  return (ship) =>
    matchesCategory(ship, category) &&
    !isBelowLimit(ship, formatConfidence, minConfidence) &&
    !isBelowLimit(ship, formatLength, minLength) &&
    phrases.every((phrase) => matchesPhrase(ship, phrase));
}

// Recomputes the list and the counts. If `preferred` is no longer listed, the first listed ship is selected.
function refreshList(preferred = selected) {
  const ships = getAllShips();
  listedShips = ships.filter(createFilter()).sort(compareShips);
  const counts = { unreviewed: 0, accepted: 0, rejected: 0, added: 0 };
  for (const scene of scenes) scene.unreviewedCount = 0;
  for (const ship of ships) {
    const status = getStatus(ship);
    counts[status]++;
    if (status === "unreviewed") ship.scene.unreviewedCount++;
  }
  if (!counts.added) delete counts.added;
  getElement("progress").textContent = Object.entries(counts).map(([status, count]) => `${count} ${STATUS_LABELS[status]}`).join(", ");
  getElement("count").textContent = `${listedShips.length} of ${ships.length}`;
  getElement("rows").style.height = `${listedShips.length * ROW_HEIGHT}px`;
  getElement("undo").disabled = !undoSteps.length;
  drawSceneMenu();
  const isSelectable = preferred === null || preferred?.isUnseen || listedShips.includes(preferred);
  selectShip(isSelectable ? preferred : listedShips[0]);
}

// The buttons are created once, so that they keep the focus.
function createHeadings() {
  for (const column of COLUMNS) {
    column.button = getElement("headings").appendChild(createElement("button", column.heading));
    column.button.onclick = () => {
      delete sortOrder.column.button.dataset.arrow;
      Object.assign(sortOrder, { column, sign: column === sortOrder.column ? -sortOrder.sign : 1 });
      column.button.dataset.arrow = sortOrder.sign > 0 ? "▲" : "▼";
      refreshList(null);
      selectShip(listedShips[0]);
    };
  }
}

function createRow(ship, index) {
  const row = createElement("div", "", "row");
  const cells = COLUMNS.slice(1).map((column) => createElement("span", column.getText(ship), column.getClassName?.(ship)));
  row.append(ship.chip ? Object.assign(new Image(), { src: ship.chip.source, alt: "" }) : createElement("span"), ...cells);
  row.style.top = `${index * ROW_HEIGHT}px`;
  Object.assign(row, { role: "option", ariaSelected: ship === selected, onclick: () => selectShip(ship) });
  return row;
}

function drawRows() {
  const { scrollTop, clientHeight } = getElement("list");
  const first = Math.max(Math.floor(scrollTop / ROW_HEIGHT), 0);
  const visibleShips = listedShips.slice(first, first + Math.ceil(clientHeight / ROW_HEIGHT) + 1);
  getElement("rows").replaceChildren(...visibleShips.map((ship, offset) => createRow(ship, first + offset)));
}

function selectShip(ship) {
  selected = ship ?? null;
  const [list, top] = [getElement("list"), listedShips.indexOf(selected) * ROW_HEIGHT];
  if (top >= 0) list.scrollTop = clamp(list.scrollTop, top + ROW_HEIGHT - list.clientHeight, top);
  if (selected) {
    if (selected.scene !== view.scene) showScene(selected.scene);
    ensureVisible(selected.cells);
  }
  drawRows();
  drawDetail();
  scheduleMapPaint();
}

// Moves through the scene's undetected AIS ships if one is selected, and otherwise through the list.
function moveSelection(offset) {
  const ships = selected?.isUnseen ? selected.scene.unseen : listedShips;
  selectShip(ships[clamp(ships.indexOf(selected) + offset, 0, ships.length - 1)]);
}
