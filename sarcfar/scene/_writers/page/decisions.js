// The review's state: a decision for each ship id, its storage, and the undo history.

const STATUS_LABELS = { unreviewed: "to review", accepted: "kept", rejected: "rejected", added: "added" };
// Each decision is a separate localStorage entry, so that two tabs cannot overwrite each other's.
const STORAGE_PREFIX = "sarcfar:id:";
const UNDO_STORAGE_KEY = `sarcfar:undo:${location.pathname}`;
const MAX_UNDO_STEPS = 200;

const decisions = new Map();
// Each step is a list of [id, previous decision].
let undoSteps = [];

const isDecision = (value) => value === "accepted" || value === "rejected";

function getStatus(ship) {
  const decision = decisions.get(ship.id) ?? (ship.isFalseAlarm ? "rejected" : "unreviewed");
  return ship.isAdded && decision === "accepted" ? "added" : decision;
}

// Returns the detected ships, followed by the added ones.
function getAllShips() {
  const addedShips = [...decisions.keys()].map(getAddedShip).filter(Boolean);
  return detectedShips.concat(addedShips);
}

function tryStorage(action) {
  try {
    action();
  } catch {
    showError("This browser cannot store the decisions. Click Save review before you close the page.");
  }
}

function setDecision(id, value) {
  if (isDecision(value)) decisions.set(id, value);
  else decisions.delete(id);
}

function readStorageEntry(key, value) {
  const id = key.slice(STORAGE_PREFIX.length);
  if (key.startsWith(STORAGE_PREFIX) && isKnownId(id)) setDecision(id, value);
}

// Version 0.2.0 stored "kept" or "rejected" by the table's digest and the row index. Those entries are copied,
// not moved, so that its pages still show them.
function migrateLegacyDecisions() {
  const idsByDigest = new Map(Object.entries({ ...data.legacyPages, [data.legacyKey]: data.table.id }));
  for (const key of Object.keys(localStorage)) {
    const [namespace, digest, index] = key.split(":");
    const id = namespace === "sarcfar" && idsByDigest.get(digest)?.[index];
    if (id && localStorage.getItem(STORAGE_PREFIX + id) === null) {
      const value = localStorage.getItem(key);
      storeDecision(id, value === "kept" ? "accepted" : value);
    }
  }
}

function loadDecisions() {
  decisions.clear();
  tryStorage(() => {
    for (const [key, value] of Object.entries(localStorage)) readStorageEntry(key, value);
    migrateLegacyDecisions();
    const steps = JSON.parse(sessionStorage.getItem(UNDO_STORAGE_KEY)) ?? [];
    undoSteps = steps.map((step) => step.filter(([id]) => isKnownId(id))).filter((step) => step.length);
  });
}

// A cleared decision is stored as "unreviewed", which prevents a legacy entry from being migrated again.
function storeDecision(id, decision) {
  setDecision(id, decision);
  tryStorage(() => localStorage.setItem(STORAGE_PREFIX + id, decision ?? "unreviewed"));
}

function storeUndoSteps() {
  tryStorage(() => sessionStorage.setItem(UNDO_STORAGE_KEY, JSON.stringify(undoSteps)));
}

// Applies `changes`, a list of [id, decision], as one undo step.
function applyDecisions(changes) {
  if (!changes.length) return;
  undoSteps = [...undoSteps, changes.map(([id]) => [id, decisions.get(id)])].slice(-MAX_UNDO_STEPS);
  for (const [id, decision] of changes) storeDecision(id, decision);
  storeUndoSteps();
}

// Reverts the last step, and returns the id of its first ship.
function revertLastStep() {
  const step = undoSteps.pop() ?? [];
  for (const [id, decision] of step) storeDecision(id, decision);
  storeUndoSteps();
  return step[0]?.[0];
}
