// The panel with the selected ship's chip and properties.

const FLAG_EXPLANATIONS = {
  ghost: "an azimuth ambiguity, a faint copy of a much brighter echo along the radar's track",
  sidelobe: "a detached part of the cross around a very bright point",
  wake: "the wake or smear of a much brighter ship nearby",
  too_long: "longer than any ship, such as a breakwater, a pier or a rain cell",
  interference: "part of a streak of radio interference from another radar",
  clutter: "too irregular for a ship, such as a pier, a bridge or a piece of unmasked shore",
  near_shore: "within 1 km of the shore, where rocks and structures resemble ships",
  at_edge: "possibly truncated by the image's edge or by missing data",
};

function formatGhostSource({ scene, cells, ghostSource }) {
  if (!ghostSource) return "";
  const [height, width] = scene.pixelSize ?? [1, 1];
  const distance = Math.hypot((ghostSource.row - cells.row) * height, (ghostSource.col - cells.col) * width);
  const distanceText = scene.pixelSize ? formatFixed(distance / 1000, 2, " km") : formatFixed(distance, 0, " px");
  return joinNonEmpty(`${distanceText} away`, formatFixed(ghostSource.db, 0, " dB brighter"));
}

function formatAisMatch(ship) {
  const { cells } = ship;
  if (!hasAis) return "";
  if (cells.dark) return "dark: AIS covers this position and time, but no ship matches";
  if (cells.mmsi === null) return joinNonEmpty("unknown", ship.darkReason);
  return joinNonEmpty(
    cells.vessel_name,
    `MMSI ${cells.mmsi}`,
    cells.imo && `IMO ${cells.imo}`,
    cells.vessel_type,
    formatFixed(cells.ais_length_m, 0, " m long"),
    formatFixed(cells.ais_speed_kn, 1, " kn"),
    formatFixed(cells.ais_distance_m, 0, " m off"),
  );
}

function getShipProperties(ship) {
  const { cells } = ship;
  const width = formatFixed(cells.width_m ?? cells.width_px, 0, getLengthUnit(ship));
  return {
    Status: STATUS_LABELS[getStatus(ship)],
    ...Object.fromEntries(getFlags(ship).map((flag) => [flag, FLAG_EXPLANATIONS[flag] ?? "flagged"])),
    Source: formatGhostSource(ship),
    Confidence: joinNonEmpty(formatConfidence(ship), cells.label),
    AIS: formatAisMatch(ship),
    Size: width && `${formatFixed(getLength(ship), 0)} × ${width}, axis ${formatFixed(cells.axis_deg, 0, "°")}`,
    Echo: joinNonEmpty(formatFixed(cells.contrast_db, 1, " dB over the sea"), formatFixed(cells.rcs_dbsm, 1, " dBm²"), cells.polarisation),
    Position: formatPosition(cells),
    Shore: formatFixed(cells.shore_m, 0, " m"),
    Time: cells.time,
    File: cells.file,
    Id: ship.id,
  };
}

function getUnseenProperties({ cells }) {
  return {
    Status: "AIS ship, not detected",
    AIS: joinNonEmpty(cells.vessel_name, `MMSI ${cells.mmsi}`),
    Position: formatPosition(cells),
    Speed: joinNonEmpty(formatFixed(cells.speed_knots, 1, " kn"), cells.course_deg !== null && `course ${cells.course_deg}°`),
    Length: formatFixed(cells.length_m, 0, " m"),
    Time: cells.time,
    File: cells.file,
  };
}

function describeEmptySelection() {
  if (!view.scene) return "No scene was searched.";
  const sceneShips = getAllShips().filter((ship) => ship.scene === view.scene);
  if (!sceneShips.length) return `This scene: ${view.scene.summary}.`;
  if (listedShips.some((ship) => ship.scene === view.scene)) return "No ship is selected.";
  const unknownCount = getElement("status-filter").value === "dark" ? countUnknownAis(view.scene) : 0;
  const caveat = unknownCount ? ` The AIS status of ${formatCount(unknownCount, "ship")} is unknown.` : "";
  return `No ship in this scene passes the filters.${caveat}`;
}

function drawDetail() {
  const chip = selected?.chip;
  getElement("chip").style.visibility = chip ? "visible" : "hidden";
  if (chip) {
    document.querySelector("#chip img").src = chip.source;
    document.querySelector("#chip polygon").setAttribute("points", chip.outline.join(" "));
  }
  getElement("keep").disabled = getElement("reject").disabled = !selected || Boolean(selected.isUnseen);
  const properties = selected
    ? (selected.isUnseen ? getUnseenProperties : getShipProperties)(selected)
    : { Note: describeEmptySelection() };
  const nonEmpty = Object.entries(properties).filter(([, text]) => text);
  getElement("properties").replaceChildren(...nonEmpty.flatMap(([name, text]) => [createElement("dt", name), createElement("dd", text)]));
}
