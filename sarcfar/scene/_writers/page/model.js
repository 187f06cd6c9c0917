// The scenes and their ships, built from the embedded data. A ship's `cells` are its row of the result table.

const data = JSON.parse(getElement("data").textContent);
const columnNames = Object.keys(data.table);
const emptyCells = Object.fromEntries(columnNames.map((name) => [name, null]));
const hasAis = data.runMetadata.scenes.some((metadata) => metadata.settings.ais);

const getFlags = ({ cells }) => (cells.flags ? cells.flags.split(";") : []);
const isRejectionFlag = (flag) => data.rejectionFlags.includes(flag);

const detectedShips = [];
const scenes = data.scenes.map((entry, sceneIndex) => {
  const scene = { ...entry, metadata: data.runMetadata.scenes[sceneIndex] };
  for (let indexInScene = 0; indexInScene < scene.metadata.ships; indexInScene++) {
    const index = detectedShips.length;
    const cells = { ...emptyCells };
    for (const name of columnNames) cells[name] = data.table[name][index];
    detectedShips.push({
      id: cells.id || `${scene.key}-${cells.row}-${cells.col}`,
      index,
      scene,
      cells,
      chip: scene.chips?.[indexInScene],
      ghostSource: scene.ghostSources?.[indexInScene],
      darkReason: scene.darkReasons[indexInScene],
      isFalseAlarm: getFlags({ cells }).some(isRejectionFlag),
    });
  }
  // The AIS ships that match no detection. They can be selected, but take no decision.
  scene.unseen = (scene.metadata.unseen ?? []).map((cells, index) => {
    const { row, col, source } = scene.unseenImages?.[index] ?? {};
    const chip = source && { source, outline: [[50, 44], [56, 50], [50, 56], [44, 50]] };
    return { scene, cells: { ...cells, row, col }, chip, isUnseen: true };
  });
  return scene;
});
const detectedIds = new Set(detectedShips.map((ship) => ship.id));

// Returns the position of a pixel. Interpolating unit vectors is also valid at the poles and the antimeridian.
function locatePixel(scene, { row, col }) {
  const grid = scene.lonLatGrid;
  if (!grid) return { row, col, lon: null, lat: null };
  const radiansPerDegree = Math.PI / 180;
  const [v, u] = [row, col].map((pixel, axis) => ((pixel + 0.5) / scene.shape[axis]) * (grid.length - 1));
  const [top, left] = [v, u].map((value) => clamp(Math.floor(value), 0, grid.length - 2));
  let [x, y, z] = [0, 0, 0];
  for (const [i, rowWeight] of [[top, top + 1 - v], [top + 1, v - top]]) {
    for (const [j, colWeight] of [[left, left + 1 - u], [left + 1, u - left]]) {
      const [lon, lat] = grid[i][j].map((degrees) => degrees * radiansPerDegree);
      x += rowWeight * colWeight * Math.cos(lat) * Math.cos(lon);
      y += rowWeight * colWeight * Math.cos(lat) * Math.sin(lon);
      z += rowWeight * colWeight * Math.sin(lat);
    }
  }
  const toDegrees = (radians) => Number((radians / radiansPerDegree).toFixed(6));
  return { row, col, lon: toDegrees(Math.atan2(y, x)), lat: toDegrees(Math.atan2(z, Math.hypot(x, y))) };
}

const isInsideScene = ({ shape }, { row, col }) => row >= 0 && col >= 0 && row < shape[0] && col < shape[1];

// An added ship's id encodes its scene and pixel, so a review consists of nothing but ids and statuses.
const formatAddedId = (scene, { row, col }) => `${scene.key}-${row}-${col}-added`;
const addedShipCache = new Map();

// Returns the added ship with this `id`, or undefined if `id` is not that of a pixel in one of the scenes.
function getAddedShip(id) {
  const match = id.endsWith("-added") && !addedShipCache.has(id) && /^(\w+)-(\d+)-(\d+)-added$/.exec(id);
  const scene = match && scenes.find(({ key }) => key === match[1]);
  const pixel = scene && { row: Number(match[2]), col: Number(match[3]) };
  if (pixel && isInsideScene(scene, pixel)) {
    const { file, product, time } = scene.metadata;
    const cells = { ...emptyCells, ...locatePixel(scene, pixel), id, file, product, time, flags: "" };
    addedShipCache.set(id, { id, index: detectedShips.length + addedShipCache.size, scene, cells, isAdded: true });
  }
  return addedShipCache.get(id);
}

const isKnownId = (id) => detectedIds.has(id) || Boolean(getAddedShip(id));
