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

function addFilter(table) {
  const input = Object.assign(document.createElement("input"), { type: "search", placeholder: "Filter" });
  input.setAttribute("aria-label", `Filter: ${table.parentElement.getAttribute("aria-label")}`);
  input.addEventListener("input", () => {
    const wanted = input.value.toLowerCase();
    for (const row of table.tBodies[0].rows) row.hidden = !row.textContent.toLowerCase().includes(wanted);
  });
  const controls = Object.assign(document.createElement("p"), { className: "controls" });
  controls.append(input);
  table.parentElement.before(controls);
}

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
if (!document.getElementById("plotly-js")) document.body.dataset.ready = "true";
