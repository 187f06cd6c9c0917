// Pointer input on the map: hover, click, drag, pinch and wheel.

const MAX_CLICK_TRAVEL = 5;
// The screen position of each pressed pointer, by pointer id.
const pointers = new Map();
let pointerTravel = 0;

// Returns the centroid of the pressed pointers, and their summed distance from it.
function measurePointers() {
  const points = [...pointers.values()];
  const [x, y] = [0, 1].map((axis) => points.reduce((sum, point) => sum + point[axis], 0) / points.length);
  return { x, y, spread: points.reduce((sum, point) => sum + Math.hypot(point[0] - x, point[1] - y), 0) };
}

function getPixelAt(event) {
  const { row, col } = toPixel(event.offsetX, event.offsetY);
  const pixel = { row: Math.round(row), col: Math.round(col) };
  return view.scene && isInsideScene(view.scene, pixel) ? pixel : null;
}

function showCoordinates(event) {
  const pixel = getPixelAt(event);
  getElement("coordinates").textContent = pixel ? formatPosition(locatePixel(view.scene, pixel)) : "";
}

function handleMapClick(event) {
  const pixel = getPixelAt(event);
  if (isAddMode()) {
    if (pixel) addShip(pixel);
  } else if (view.scene) {
    const ship = findNearestShip(event.offsetX, event.offsetY);
    if (ship) selectShip(ship);
  }
}

canvas.onpointerdown = (event) => {
  if (event.button) return;
  // A second pointer starts a pinch, which is never a click.
  pointerTravel = pointers.size ? Infinity : 0;
  pointers.set(event.pointerId, [event.offsetX, event.offsetY]);
  canvas.setPointerCapture(event.pointerId);
  showCoordinates(event);
};

canvas.onpointermove = (event) => {
  if (pointers.has(event.pointerId)) {
    const before = measurePointers();
    pointers.set(event.pointerId, [event.offsetX, event.offsetY]);
    const after = measurePointers();
    pointerTravel += Math.hypot(after.x - before.x, after.y - before.y);
    panView(after.x - before.x, after.y - before.y);
    if (before.spread && after.spread) zoomView(after.spread / before.spread, after.x, after.y);
  }
  showCoordinates(event);
};

canvas.onpointerup = (event) => {
  if (pointers.delete(event.pointerId) && pointerTravel < MAX_CLICK_TRAVEL) handleMapClick(event);
};

canvas.onpointercancel = (event) => pointers.delete(event.pointerId);

canvas.onwheel = (event) => {
  event.preventDefault();
  zoomView(Math.exp(-event.deltaY / 400), event.offsetX, event.offsetY);
};
