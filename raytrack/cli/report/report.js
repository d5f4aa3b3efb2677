// Pointing, sorting and filtering. The page is whole without this, and users' text is only ever set as text.
const table = document.getElementById("trials"), box = table.parentElement, rows = [...table.tBodies[0].rows];
const all = (selector) => [...document.querySelectorAll(selector)];
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

function copyOfLine(curve, kind) {
  const copy = curve.querySelector(":scope > path").cloneNode();
  copy.removeAttribute("style");
  copy.setAttribute("class", kind);
  return copy;
}

// A thin line is hard to hit, so each gets a wide one that cannot be seen.
for (const curve of all("g[data-trial]")) {
  curve.querySelector("title").remove();
  if (curve.querySelector(":scope > path")) curve.append(copyOfLine(curve, "reach"));
  else curve.removeAttribute("data-trial");
}

const tip = document.body.appendChild(make("div", { id: "tip", hidden: true }));
let lit;

function light(place) {
  for (const one of all(".lit")) one.matches("path") ? one.remove() : one.classList.remove("lit");
  for (const one of all(`[data-trial="${place}"]`)) {
    if (one.matches("g")) one.ownerSVGElement.append(copyOfLine(one, "lit")); // Last, so that it is on top.
    else one.classList.add("lit");
  }
  lit = place;
}

function point(event) {
  const place = event.target.closest("[data-trial]")?.dataset.trial, row = rows[place];
  if (place !== lit) {
    light(place);
    if (row && !box.contains(event.target)) box.scrollTop = row.offsetTop - 60;
  }
  tip.hidden = !row;
  if (!row) return;
  tip.textContent = `#${+place + 1} ${row.dataset.name}`;
  tip.style.left = "0";
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${Math.max(0, event.clientY - tip.offsetHeight - 12)}px`;
}

addEventListener("pointermove", point);
addEventListener("pointerdown", point);
addEventListener("scroll", () => (tip.hidden = true));

const words = new Intl.Collator("en", { numeric: true });

function sortBy(header) {
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  for (const other of header.parentElement.cells) other.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  const order = (one, other) => {
    const [a, b] = [one, other].map((row) => row.cells[header.cellIndex]);
    // Empty cells go last, whichever the direction.
    return !a.textContent - !b.textContent || sign * (a.dataset.key - b.dataset.key || words.compare(a.textContent, b.textContent));
  };
  table.tBodies[0].append(...[...rows].sort(order));
}

table.tHead.className = "sortable";
for (const header of table.tHead.rows[0].cells) {
  header.replaceChildren(make("button", { textContent: header.textContent, onclick: () => sortBy(header) }));
}

const filter = make("input", { type: "search", placeholder: "Filter, as in: lr=0.001 finished", ariaLabel: "Filter the trials" });
const count = make("span");
box.before(filter, count);
// A path is left out, as Ray puts the date and every hyperparameter in it.
const texts = rows.map((row) => [...row.cells].slice(0, -1).map((cell) => `${cell.dataset.label ?? ""}=${cell.textContent}`.toLowerCase()));
filter.oninput = () => {
  const wanted = filter.value.toLowerCase().split(/\s+/);
  const has = (cells, word) => cells.some((text) => (/.=./.test(word) && text.startsWith(word) ? text === word : text.includes(word)));
  rows.forEach((row, place) => (row.hidden = !wanted.every((word) => has(texts[place], word))));
  for (const curve of all("g[data-trial]")) curve.classList.toggle("filtered", rows[curve.dataset.trial].hidden);
  count.textContent = filter.value && `${rows.filter((row) => !row.hidden).length} of ${rows.length} trials`;
};
