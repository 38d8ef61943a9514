"use strict";
// Sorting and filtering for tables marked data-tools. They are complete without it.

const FILTER_FROM_ROWS = 8;

function sortRows(table, heading) {
  const numeric = heading.classList.contains("n");
  const was = heading.getAttribute("aria-sort");
  const order = was ? (was === "ascending" ? "descending" : "ascending") : numeric ? "descending" : "ascending";
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", order);
  const keyed = [...table.tBodies[0].rows].map((row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, key: numeric ? parseFloat(cell.dataset.value) : cell.textContent.trim() };
  });
  const sign = order === "ascending" ? 1 : -1;
  // A missing value is not a small one: it goes last either way.
  const compare = (a, b) => (numeric ? isNaN(a) - isNaN(b) || sign * (a - b) || 0 : sign * a.localeCompare(b));
  table.tBodies[0].append(...keyed.sort((a, b) => compare(a.key, b.key)).map((item) => item.row));
}

const filters = new Map(); // each table's box

// `innerText` would do, but is of no use in a row that is hidden.
function shownText(node) {
  if (node.matches?.("details:not([open])")) return node.querySelector("summary").textContent;
  return node.children?.length ? [...node.childNodes].map(shownText).join("") : node.textContent;
}

function dropEmptyColumns(table) {
  const [headings, rows] = [table.tHead?.rows[0].cells ?? [], [...(table.tBodies[0]?.rows ?? [])]];
  if (!rows.length || rows.some((row) => row.cells.length !== headings.length)) return;
  for (const heading of headings) {
    const cells = rows.map((row) => row.cells[heading.cellIndex]);
    if (cells.every((cell) => !cell.children.length && !cell.textContent.trim())) for (const cell of [heading, ...cells]) cell.hidden = true;
  }
}

// A row stays if it holds every word. The count is printed too, so that paper never drops rows in silence.
function filterRows(table, text, status) {
  const wanted = text.toLowerCase().split(/\s+/).filter(Boolean);
  const rows = [...table.tBodies[0].rows];
  for (const row of rows) {
    const held = [...row.cells].map(shownText).join(" ").toLowerCase();
    row.hidden = !wanted.every((word) => held.includes(word));
  }
  const shown = rows.filter((row) => !row.hidden).length;
  const count = shown ? `Showing ${shown} of ${rows.length} rows` : `None of these ${rows.length} rows matches`;
  status.textContent = wanted.length ? `${count}: filtered by “${text.trim()}”.` : "";
}

function clearFilter(table) {
  const input = filters.get(table);
  if (!input) return;
  input.value = "";
  input.dispatchEvent(new Event("input", { bubbles: true }));
}

function addFilter(table) {
  const input = Object.assign(document.createElement("input"), { type: "search", placeholder: "Filter", autocomplete: "off" });
  input.setAttribute("aria-label", `Filter: ${table.parentElement.getAttribute("aria-label")}`);
  const status = Object.assign(document.createElement("span"), { className: "filtered" });
  status.setAttribute("role", "status");
  input.addEventListener("input", () => filterRows(table, input.value, status));
  const controls = Object.assign(document.createElement("p"), { className: "filter" });
  controls.append(input, " ", status);
  table.parentElement.before(controls);
  filters.set(table, input);
}

document.querySelectorAll("table").forEach(dropEmptyColumns);
for (const table of document.querySelectorAll("table[data-tools]")) {
  for (const heading of table.tHead.rows[0].cells) {
    const button = Object.assign(document.createElement("button"), { type: "button" });
    button.append(...heading.childNodes);
    button.addEventListener("click", () => sortRows(table, heading));
    heading.append(button);
  }
  if (table.tBodies[0].rows.length >= FILTER_FROM_ROWS) addFilter(table);
}
for (const element of document.querySelectorAll(".scripted")) element.hidden = false;
if (!document.getElementById("chart-data")) document.body.dataset.ready = "true";
