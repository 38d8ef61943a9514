// The index keeps each table's filter and sort while the reader visits reports and comes back.

const VIEW_KEY = `nsys-diagnose:${location.pathname}`;

// The history entry serves Back, and the tab's storage a report's link to the index. A browser may refuse storage.
function savedViews() {
  try {
    return history.state ?? JSON.parse(sessionStorage.getItem(VIEW_KEY)) ?? {};
  } catch {
    return {};
  }
}

function saveViews(views) {
  try {
    history.replaceState(views, "");
    sessionStorage.setItem(VIEW_KEY, JSON.stringify(views));
  } catch {
    // The page works without.
  }
}

function keepView(table, views) {
  const section = table.closest("section");
  const [input, headings] = [section.querySelector("input[type=search]"), [...table.tHead.rows[0].cells]];
  const { filter, column, order } = views[section.id] ?? {};
  // A heading's first click gives one order, and its second the other.
  for (let click = 0; click < 2 && headings[column] && headings[column].getAttribute("aria-sort") !== order; click++) {
    headings[column].querySelector("button").click();
  }
  if (input && filter) {
    input.value = filter;
    input.dispatchEvent(new Event("input"));
  }
  const save = () => {
    const sorted = headings.find((heading) => heading.hasAttribute("aria-sort"));
    views[section.id] = { filter: input?.value, column: sorted?.cellIndex, order: sorted?.getAttribute("aria-sort") };
    saveViews(views);
  };
  input?.addEventListener("input", save);
  table.tHead.addEventListener("click", save);
}

// One name is looked for among the profiles and the failures alike.
const [profileBox, failureTable] = ["#profiles input[type=search]", "#failures table"].map((own) => document.querySelector(own));
profileBox?.addEventListener("input", () => {
  const wanted = profileBox.value.trim().toLowerCase();
  const count = wanted && failureTable ? [...failureTable.tBodies[0].rows].filter((row) => row.cells[0].textContent.toLowerCase().includes(wanted)).length : 0;
  const link = Object.assign(document.createElement("a"), { href: "#failures", textContent: `${count} that failed ${count === 1 ? "matches" : "match"}.` });
  if (count) profileBox.nextElementSibling.append(" ", link);
});

const views = savedViews();
for (const table of document.querySelectorAll("table[data-tools]")) keepView(table, views);
