// The map's viewport and painting.

const canvas = getElement("map");
// `row` and `col` are at the canvas centre, `zoom` is in screen pixels per column, and `aspect` is a pixel's height
// over its width. The canvas size is cached, since reading it for each marker is slow.
const view = { scene: null, image: null, row: 0, col: 0, zoom: 1, aspect: 1, width: 1, height: 1, isFitted: true };
const MAX_ZOOM = 32;
const PICK_RADIUS = 20;

const getColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const computeFitZoom = ([rowCount, colCount]) => 0.98 * Math.min(view.width / colCount, view.height / view.aspect / rowCount);
const isOnScreen = (x, y) => x >= 0 && y >= 0 && x <= view.width && y <= view.height;
const getSceneShips = () => listedShips.filter((ship) => ship.scene === view.scene);

function toScreen({ row, col }) {
  return [view.width / 2 + (col - view.col) * view.zoom, view.height / 2 + (row - view.row) * view.zoom * view.aspect];
}

function toPixel(x, y) {
  return { row: view.row + (y - view.height / 2) / view.zoom / view.aspect, col: view.col + (x - view.width / 2) / view.zoom };
}

function updateView(properties) {
  Object.assign(view, { isFitted: false }, properties);
  scheduleMapPaint();
}

function fitView() {
  if (!view.scene) return;
  const { shape } = view.scene;
  updateView({ row: (shape[0] - 1) / 2, col: (shape[1] - 1) / 2, zoom: computeFitZoom(shape), isFitted: true });
}

function resizeView() {
  Object.assign(view, { width: canvas.clientWidth, height: canvas.clientHeight });
  if (view.isFitted) fitView();
  scheduleMapPaint();
}

function setMapScene(scene) {
  const image = scene.overview && Object.assign(new Image(), { onload: scheduleMapPaint, src: scene.overview });
  Object.assign(view, { scene, image, aspect: scene.pixelSize ? scene.pixelSize[0] / scene.pixelSize[1] : 1 });
  getElement("coordinates").textContent = "";
  fitView();
}

function ensureVisible({ row, col }) {
  if (row !== undefined && !isOnScreen(...toScreen({ row, col }))) updateView({ row, col });
}

function panView(dx, dy) {
  updateView(toPixel(view.width / 2 - dx, view.height / 2 - dy));
}

// Zooms about the screen point (x, y).
function zoomView(factor, x = view.width / 2, y = view.height / 2) {
  if (!view.scene) return;
  const [dx, dy] = [x - view.width / 2, y - view.height / 2];
  panView(-dx, -dy);
  view.zoom = clamp(view.zoom * factor, computeFitZoom(view.scene.shape) / 2, MAX_ZOOM);
  panView(dx, dy);
}

// Centres the selected ship, together with its source if it is a ghost.
function zoomToSelection() {
  if (selected?.cells.row === undefined) return;
  const [a, b] = [selected.cells, selected.ghostSource ?? selected.cells];
  const extent = [a.row - b.row, a.col - b.col].map((offset) => Math.max(1.5 * Math.abs(offset), 200));
  updateView({ row: (a.row + b.row) / 2, col: (a.col + b.col) / 2, zoom: computeFitZoom(extent) });
}

function findNearestShip(x, y) {
  let [nearest, minDistance] = [null, PICK_RADIUS];
  for (const ship of getSceneShips().concat(view.scene.unseen)) {
    const [shipX, shipY] = toScreen(ship.cells);
    const distance = Math.hypot(shipX - x, shipY - y);
    if (distance < minDistance) [nearest, minDistance] = [ship, distance];
  }
  return nearest;
}

function tracePolygon(path, points) {
  points.forEach((point, index) => (index ? path.lineTo(...point) : path.moveTo(...point)));
  path.closePath();
}

function traceCircle(path, x, y, radius = 7) {
  path.moveTo(x + radius, y);
  path.arc(x, y, radius, 0, 2 * Math.PI);
}

const MARKER_TRACERS = {
  unreviewed: traceCircle,
  accepted: traceCircle,
  added: (path, x, y) => tracePolygon(path, [[x, y - 9], [x + 8, y + 6], [x - 8, y + 6]]),
  rejected: (path, x, y) => [-5, 5].forEach((dy) => tracePolygon(path, [[x - 5, y - dy], [x + 5, y + dy]])),
  dark: (path, x, y) => path.rect(x - 10, y - 10, 20, 20),
  unseen: (path, x, y) => tracePolygon(path, [[x - 8, y], [x, y - 8], [x + 8, y], [x, y + 8]]),
};

function paintOverview(context) {
  const { shape, step, searchedRings } = view.scene;
  const [left, top] = toScreen({ row: -0.5, col: -0.5 });
  const [xScale, yScale] = [view.zoom, view.zoom * view.aspect];
  if (view.image?.complete) {
    context.drawImage(view.image, left, top, view.image.width * step * xScale, view.image.height * step * yScale);
  }
  if (!searchedRings) return;
  const unsearched = new Path2D();
  unsearched.rect(left, top, shape[1] * xScale, shape[0] * yScale);
  for (const ring of searchedRings) tracePolygon(unsearched, ring.map(([row, col]) => toScreen({ row, col })));
  context.fillStyle = `${getColour("masked")}55`;
  context.fill(unsearched, "evenodd");
}

function paintMarkers(context) {
  const ships = getSceneShips();
  const markedShips = Object.groupBy(ships, getStatus);
  Object.assign(markedShips, { dark: ships.filter(({ cells }) => cells.dark), unseen: view.scene.unseen });
  context.lineWidth = 1.5;
  for (const [markerType, group] of Object.entries(markedShips)) {
    // One marker of a type is drawn in each cell of 8 x 8 screen pixels, which bounds the time of a frame.
    const occupiedCells = new Set();
    context.strokeStyle = getColour(markerType);
    for (const ship of group) {
      const [x, y] = toScreen(ship.cells);
      const cell = (y >> 3) * 4096 + (x >> 3);
      if (!isOnScreen(x, y) || occupiedCells.has(cell)) continue;
      occupiedCells.add(cell);
      context.beginPath();
      MARKER_TRACERS[markerType](context, x, y);
      context.stroke();
    }
  }
}

function paintGhostSource(context) {
  const [x, y] = toScreen(selected.ghostSource);
  const colour = getColour("rejected");
  Object.assign(context, { strokeStyle: colour, lineWidth: 2, font: "13px system-ui, sans-serif" });
  context.beginPath();
  traceCircle(context, x, y, 14);
  context.stroke();
  context.setLineDash([5, 5]);
  context.beginPath();
  context.moveTo(...toScreen(selected.cells));
  context.lineTo(x, y);
  context.stroke();
  context.setLineDash([]);
  const label = `source: ${formatGhostSource(selected)}`;
  const labelWidth = context.measureText(label).width;
  const labelX = x > view.width / 2 ? x - 22 - labelWidth : x + 22;
  context.fillStyle = "#000c";
  context.fillRect(labelX - 4, y - 10, labelWidth + 8, 20);
  context.fillStyle = colour;
  context.fillText(label, labelX, y + 4);
}

function paintMap() {
  if (!view.scene) return;
  Object.assign(canvas, { width: view.width * devicePixelRatio, height: view.height * devicePixelRatio });
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.imageSmoothingQuality = "high";
  paintOverview(context);
  paintMarkers(context);
  if (selected?.scene !== view.scene) return;
  if (selected.ghostSource) paintGhostSource(context);
  Object.assign(context, { strokeStyle: "white", lineWidth: 3 });
  context.beginPath();
  traceCircle(context, ...toScreen(selected.cells), 17);
  context.stroke();
}

const scheduleMapPaint = throttleToFrame(paintMap);
