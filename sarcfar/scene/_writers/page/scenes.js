// The scene menu, and the displayed scene's coverage, warnings and undetected AIS ships.

const MAX_FILE_NAME_LENGTH = 20;
const areDistinct = (names) => new Set(names).size === names.length;

// Returns the file names if they are short and distinct, and otherwise `paths` with "…" for the tokens that all share.
function abbreviatePaths(paths) {
  const fileNames = paths.map((path) => path.split(/[\\/]/).findLast(Boolean) ?? path);
  const areShort = fileNames.every((name) => name.length <= MAX_FILE_NAME_LENGTH);
  if (paths.length === 1 || (areShort && areDistinct(fileNames))) return fileNames;
  const tokenLists = paths.map((path) => path.split(/(?<=[\\/_. -])/));
  const isShared = (index) => tokenLists.every((tokens) => tokens.at(index) === tokenLists[0].at(index));
  const names = tokenLists.map((tokens) =>
    tokens
      .map((token, index) => (isShared(index) || isShared(index - tokens.length) ? "…" : token))
      .join("")
      .replace(/[\\/_. -]?…+/g, "…"),
  );
  return areDistinct(names) ? names : paths;
}

function countUnknownAis(scene) {
  return countWhere(detectedShips, (ship) => ship.scene === scene && !ship.isFalseAlarm && ship.cells.dark === null);
}

// A count of dark ships is stated only if AIS determined the status of at least one ship.
function describeAis(scene) {
  if (!hasAis || !scene.metadata.ships) return "";
  const { matched = 0, dark = 0 } = scene.metadata.settings.ais ?? {};
  const unknownCount = countUnknownAis(scene);
  const darkText = (dark || !unknownCount) && `${dark} dark`;
  return `AIS: ${joinNonEmpty(`${matched} matched`, darkText, unknownCount && `${unknownCount} unknown`)}`;
}

function getWarnings({ metadata, error }) {
  return [
    ...(metadata.searched_pixels ? [] : ["nothing was searched"]),
    ...metadata.notes,
    ...(error ? [`no images: ${error}`] : []),
  ];
}

function createSceneMenu() {
  const names = abbreviatePaths(scenes.map(({ metadata }) => metadata.file));
  for (const [index, scene] of scenes.entries()) {
    scene.shortName = names[index];
    scene.option = getElement("scene").appendChild(createElement("option"));
    scene.option.title = scene.metadata.file;
  }
}

function drawSceneMenu() {
  for (const scene of scenes) {
    const progress = scene.metadata.ships ? `${scene.unreviewedCount} to review` : "no detections";
    const text = `${getWarnings(scene).length ? "⚠ " : ""}${scene.shortName} (${progress})`;
    if (scene.option.textContent !== text) scene.option.textContent = text;
  }
  const remainingCount = countWhere(scenes, (scene) => scene.unreviewedCount);
  const text = `Scene ${scenes.indexOf(view.scene) + 1} of ${scenes.length}, ${remainingCount} left to review`;
  getElement("scene-progress").textContent = text;
}

function createUnseenItem(ship) {
  const { vessel_name, mmsi, length_m } = ship.cells;
  const item = createElement("li");
  const button = item.appendChild(createElement("button", joinNonEmpty(vessel_name, mmsi, formatFixed(length_m, 0, " m"))));
  button.onclick = () => {
    selectShip(ship);
    zoomToSelection();
  };
  return item;
}

function showScene(scene) {
  setMapScene(scene);
  getElement("scene").selectedIndex = scenes.indexOf(scene);
  getElement("scene").title = scene.metadata.file;
  getElement("scene-notes").replaceChildren(
    createElement("li", [scene.summary, describeAis(scene)].filter(Boolean).join(". ")),
    ...getWarnings(scene).map((text) => createElement("li", `⚠ ${text}`, "warning")),
  );
  getElement("unseen").hidden = !scene.unseen.length;
  document.querySelector("#unseen summary").textContent = `AIS ships not detected: ${scene.unseen.length}`;
  document.querySelector("#unseen ul").replaceChildren(...scene.unseen.map(createUnseenItem));
  drawSceneMenu();
}

// Shows the scene at `index`, which wraps around, and selects its first ship to review.
function selectScene(index) {
  const scene = scenes.at(index % scenes.length);
  if (!scene) return;
  showScene(scene);
  const sceneShips = listedShips.filter((ship) => ship.scene === scene);
  selectShip(sceneShips.find((ship) => getStatus(ship) === "unreviewed") ?? sceneShips[0]);
}
