// Folding for the tree of ranges, and zooming for its icicle chart. Both are complete without it.

function setUpTree(rows, cells) {
  const depthOf = (row) => Number(row.dataset.depth);
  function refold() {
    let foldedAt = Infinity;
    for (const row of rows) {
      row.hidden = depthOf(row) > foldedAt;
      if (!row.hidden) foldedAt = row.dataset.open === "false" ? depthOf(row) : Infinity;
      row.querySelector("button")?.setAttribute("aria-expanded", row.dataset.open);
    }
  }
  function reveal(target) {
    let depth = depthOf(target) + 1;
    for (const row of rows.slice(0, rows.indexOf(target) + 1).reverse()) {
      if (depthOf(row) >= depth) continue;
      depth = depthOf(row);
      if (row.dataset.open) row.dataset.open = "true";
    }
    for (const row of rows) row.classList.toggle("chosen", row === target);
    refold();
    const box = target.closest(".scroll");
    box.scrollTop += target.getBoundingClientRect().top - box.getBoundingClientRect().top - box.clientHeight / 3;
  }
  for (const row of rows.filter((each) => each.dataset.open)) {
    const button = Object.assign(document.createElement("button"), { type: "button" });
    button.append(...row.cells[0].childNodes);
    button.addEventListener("click", () => {
      row.dataset.open = row.dataset.open === "false";
      refold();
    });
    row.cells[0].append(button);
  }
  const places = cells.map((cell) => ({ cell, left: parseFloat(cell.style.left), width: parseFloat(cell.style.width) }));
  for (const chosen of places) {
    chosen.cell.addEventListener("click", () => {
      for (const { cell, left, width } of chosen.width ? places : []) {
        const [from, to] = [left, left + width].map((at) => Math.min(Math.max((at - chosen.left) / chosen.width, 0), 1));
        Object.assign(cell.style, { left: `${100 * from}%`, width: `${100 * (to - from)}%` });
      }
      reveal(document.getElementById(`node-${chosen.cell.dataset.node}`));
    });
  }
  refold();
}

setUpTree([...document.querySelectorAll("#range-tree tbody tr")], [...document.querySelectorAll("#icicle > span")]);
