// The review file and the exports. Both are independent of the filters.

const REVIEW_FORMAT_VERSION = 1;

function downloadFile(suffix, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  Object.assign(createElement("a"), { href, download: data.name + suffix }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function saveReview() {
  const review = { sarcfar_review: REVIEW_FORMAT_VERSION, decisions: Object.fromEntries([...decisions].sort()) };
  downloadFile(".review.json", "application/json", `${JSON.stringify(review, null, 1)}\n`);
}

// Returns the [id, decision] entries of a review file's `text`, or throws if any part of it is invalid.
function parseReview(text) {
  const review = JSON.parse(text);
  if (review?.sarcfar_review > REVIEW_FORMAT_VERSION) {
    throw new Error(`sarcfar_review must be ${REVIEW_FORMAT_VERSION}, got ${review.sarcfar_review}; upgrade sarcfar`);
  }
  if (review?.sarcfar_review !== REVIEW_FORMAT_VERSION || review.decisions?.constructor !== Object) {
    throw new Error("it is not a file that Save review wrote");
  }
  const entries = Object.entries(review.decisions);
  const invalid = entries.find(([, decision]) => !isDecision(decision));
  if (invalid) throw new Error(`the decision for ${invalid[0]} must be "accepted" or "rejected", got ${JSON.stringify(invalid[1])}`);
  return entries;
}

// Merges `file` into the review. Its decisions take precedence.
async function loadReview(file) {
  let entries;
  try {
    entries = parseReview(await file.text());
  } catch (error) {
    showMessage(`Cannot load ${file.name}: ${error instanceof SyntaxError ? "it is not valid JSON" : error.message}.`);
    return;
  }
  const known = entries.filter(([id]) => isKnownId(id));
  const changes = known.filter(([id, decision]) => decisions.get(id) !== decision);
  const replacedCount = countWhere(changes, ([id]) => decisions.has(id));
  const ignoredCount = entries.length - known.length;
  applyDecisions(changes);
  refreshList();
  const message = joinNonEmpty(
    `Loaded ${formatCount(known.length, "decision")} from ${file.name}`,
    replacedCount && `replaced ${replacedCount} of yours`,
    ignoredCount && `ignored ${ignoredCount} for ships that are not on this page`,
  );
  showMessage(`${message}.`);
}

const getExportedShips = () => getAllShips().filter((ship) => getStatus(ship) !== "rejected");

// A restored false alarm loses what its rejection set: the flags, the ghost source and the zero confidence.
function buildExportRow(ship) {
  const row = { ...ship.cells, review_status: getStatus(ship) };
  if (ship.isFalseAlarm) {
    row.flags = getFlags(ship).filter((flag) => !isRejectionFlag(flag)).join(";");
    for (const name of ["confidence", "ghost_source_row", "ghost_source_col"]) if (name in row) row[name] = null;
  }
  return row;
}

// Returns the run metadata with the counts of the reviewed ships.
function buildExportMetadata() {
  const shipsByScene = Map.groupBy(getAllShips(), (ship) => ship.scene);
  const sceneEntries = scenes.map((scene) => {
    const ships = shipsByScene.get(scene) ?? [];
    const exported = ships.filter((ship) => getStatus(ship) !== "rejected");
    const metadata = structuredClone(scene.metadata);
    // Without `keep_rejected`, the original count includes false alarms that are not on the page.
    const unlistedCount = Math.max(metadata.rejected - countWhere(ships, (ship) => ship.isFalseAlarm), 0);
    metadata.rejected = unlistedCount + countWhere(ships, (ship) => !ship.isAdded && getStatus(ship) === "rejected");
    metadata.ships = exported.length;
    if (metadata.settings.ais) {
      metadata.settings.ais.matched = countWhere(exported, ({ cells }) => cells.dark === false);
      metadata.settings.ais.dark = countWhere(exported, ({ cells }) => cells.dark);
    }
    return metadata;
  });
  return { ...data.runMetadata, scenes: sceneEntries };
}

// Formats a cell as the CSV writer does, including the escaping of spreadsheet formulas.
function formatCsvCell(value, isFloat) {
  if (typeof value !== "string") return isFloat && Number.isInteger(value) ? value.toFixed(1) : String(value ?? "");
  const text = /^ *[=+\-@\t\r]/.test(value) ? `'${value}` : value;
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

function exportCsv() {
  const names = [...columnNames, "review_status"];
  const floatColumns = new Set(data.floatColumns);
  const formatRow = (row) => names.map((name) => formatCsvCell(row[name], floatColumns.has(name)));
  const lines = [names, ...getExportedShips().map(buildExportRow).map(formatRow)];
  downloadFile("-reviewed.csv", "text/csv", lines.map((cells) => `${cells.join(",")}\r\n`).join(""));
}

function exportGeoJson() {
  const features = getExportedShips().map(buildExportRow).map((row) => ({
    type: "Feature",
    geometry: row.lon === null ? null : { type: "Point", coordinates: [row.lon, row.lat] },
    properties: row,
  }));
  const collection = { type: "FeatureCollection", features, sarcfar: buildExportMetadata() };
  downloadFile("-reviewed.geojson", "application/geo+json", JSON.stringify(collection));
}
