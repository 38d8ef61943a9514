// Folded parts open for whatever needs them: a link, the "Expand all" button, or the printer.

const FOLDS = "details:not(td > details)"; // full kernel names would only fill pages

// Make an element visible, whatever fold or filter hides it.
function revealTarget(target) {
  if (!target) return;
  for (let fold = target.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
  target.querySelector(":scope > details, :scope > td > details")?.setAttribute("open", "");
  if (target.closest("tr[hidden]")) clearFilter(target.closest("table"));
}

function followAddress() {
  const target = document.getElementById(location.hash.slice(1));
  revealTarget(target);
  target?.scrollIntoView();
}

// A click on a link to where the address already points changes no address.
addEventListener("click", (event) => revealTarget(document.getElementById(event.target.closest?.("a[href^='#']")?.getAttribute("href").slice(1))), true);
addEventListener("hashchange", followAddress);
followAddress();

for (const button of document.querySelectorAll("[data-unfold]")) {
  button.addEventListener("click", () => {
    for (const fold of document.querySelectorAll(FOLDS)) fold.open = button.dataset.unfold === "true";
  });
}

// Charts hold their colours and width as values, so they are drawn again for paper, and again for the screen.
let openedForPrint = [];
function setPrinting(printing) {
  if (printing) openedForPrint.push(...[...document.querySelectorAll(FOLDS)].filter((fold) => !fold.open));
  for (const fold of openedForPrint) fold.open = printing;
  if (!printing) openedForPrint = [];
  document.documentElement.classList.toggle("printing", printing);
  dispatchEvent(new Event("repaint"));
}
addEventListener("beforeprint", () => setPrinting(true));
addEventListener("afterprint", () => setPrinting(false));
