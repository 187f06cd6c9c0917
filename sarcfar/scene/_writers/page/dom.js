// DOM and formatting utilities. Strings from input files and AIS are inserted as text, never as markup.

const getElement = (id) => document.getElementById(id);

function createElement(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text ?? "", className });
}

const errorMessages = new Set();
function showError(text) {
  errorMessages.add(text);
  Object.assign(getElement("errors"), { hidden: false, textContent: [...errorMessages].join("\n") });
}

// Shows the outcome of the last action. An empty `text` hides it.
function showMessage(text) {
  Object.assign(getElement("message"), { hidden: !text, textContent: text });
}

// Returns a function that schedules one call of `callback` before the next frame.
function throttleToFrame(callback) {
  let request = null;
  return () => {
    request ??= requestAnimationFrame(() => {
      request = null;
      callback();
    });
  };
}

const clamp = (value, min, max) => Math.min(Math.max(value, min), max);
const countWhere = (items, predicate) => items.reduce((count, item) => count + Boolean(predicate(item)), 0);
const joinNonEmpty = (...parts) => parts.filter(Boolean).join(", ");
const formatFixed = (value, digits, unit = "") => (value == null ? "" : value.toFixed(digits) + unit);
const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function formatPosition({ lon, lat, row, col }) {
  if (lon != null) return `lat ${formatFixed(lat, 5)}, lon ${formatFixed(lon, 5)}`;
  return `row ${Math.round(row)}, column ${Math.round(col)}`;
}
