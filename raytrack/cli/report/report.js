// Highlights, sorts and filters the trials. The page is whole without this, and users' text is only ever set as text.
// A trial's "place" is its index on the leaderboard. Its row, its curves and its line of the legend have it as data-trial.

const table = document.getElementById("trials");
const scroller = table.parentElement;
const rows = [...table.tBodies[0].rows];

function all(selector) {
  return [...document.querySelectorAll(selector)];
}

function make(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

// Highlighting

let pointedAt = null;
let kept = null; // By a click, a tap or the keyboard.
let keptBeforePress = null;
let onlyMatch = null;
const tip = make("div", { id: "tip", hidden: true });

function placeOf(element) {
  const owner = element.closest?.("[data-trial]");
  if (!owner) {
    return null;
  }
  return Number(owner.dataset.trial);
}

// A thin line is hard to hit, so each curve gets a wide copy that cannot be seen.
function addReach(curve) {
  curve.querySelector("title").remove();
  const line = curve.querySelector(":scope > path");
  if (!line) {
    return;
  }
  const reach = line.cloneNode();
  reach.removeAttribute("style");
  reach.removeAttribute("clip-path");
  reach.setAttribute("class", "reach");
  if (line.getTotalLength() === 0) {
    // A single validation has no line. A very short one with round ends is a dot.
    reach.setAttribute("d", `${line.getAttribute("d")} h 0.01`);
    reach.classList.add("single");
  }
  curve.append(reach);
}

function light(place) {
  for (const element of all(`tr[data-trial="${place}"], li[data-trial="${place}"]`)) {
    element.classList.add("lit");
  }
  for (const reach of all(`g[data-trial="${place}"]:not(.filtered) > .reach`)) {
    const line = reach.cloneNode();
    line.classList.replace("reach", "lit");
    line.classList.toggle("passing", kept !== null && place !== kept);
    reach.ownerSVGElement.append(line); // Last, so that it is on top.
  }
}

function drawHighlights() {
  for (const line of all("path.lit")) {
    line.remove();
  }
  for (const element of all(".lit, .kept")) {
    element.classList.remove("lit", "kept");
  }
  for (const place of new Set([pointedAt, onlyMatch, kept])) {
    if (place !== null) {
      light(place);
    }
  }
  if (kept !== null) {
    rows[kept].classList.add("kept");
  }
}

function keep(place) {
  kept = place;
  drawHighlights();
}

function scrollToRow(place) {
  scroller.scrollTop = rows[place].offsetTop - 60;
}

function showTip(place, event) {
  tip.textContent = `#${place + 1} ${rows[place].dataset.name}`;
  tip.hidden = false;
  tip.style.left = "0"; // Its width is measured where it has the most room.
  const furthestLeft = innerWidth - tip.offsetWidth - 20;
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, furthestLeft))}px`;
  tip.style.top = `${Math.max(0, event.clientY - tip.offsetHeight - 12)}px`;
}

function hideTip() {
  tip.hidden = true;
}

function onPointerMove(event) {
  if (event.pointerType === "touch") {
    return; // A finger that moves is scrolling.
  }
  const place = placeOf(event.target);
  if (place !== pointedAt) {
    pointedAt = place;
    drawHighlights();
    if (place !== null && !scroller.contains(event.target)) {
      scrollToRow(place);
    }
  }
  if (place === null) {
    hideTip();
  } else {
    showTip(place, event);
  }
}

// A press focuses a row, and so keeps it, before the click comes.
function onPointerDown() {
  keptBeforePress = kept;
}

function onClick(event) {
  const place = placeOf(event.target);
  const wasKept = place === keptBeforePress;
  keptBeforePress = null;
  if (place === null) {
    return;
  }
  if (wasKept && !event.target.closest("details")) {
    keep(null);
    return;
  }
  keep(place);
  if (!scroller.contains(event.target)) {
    scrollToRow(place);
    showTip(place, event);
  }
}

function onFocus(event) {
  const place = placeOf(event.target);
  if (place !== null) {
    keep(place);
  }
}

function onKey(event) {
  if (event.key === "Escape") {
    keep(null);
  } else if (event.key === "Enter") {
    onFocus(event);
  }
}

// Sorting

const alphabet = new Intl.Collator("en", { numeric: true });

// Empty cells go last, whichever the direction.
function compareCells(first, second, direction) {
  const firstIsEmpty = first.textContent.trim() === "";
  const secondIsEmpty = second.textContent.trim() === "";
  if (firstIsEmpty || secondIsEmpty) {
    return Number(firstIsEmpty) - Number(secondIsEmpty);
  }
  const difference = first.dataset.key - second.dataset.key;
  if (!Number.isNaN(difference)) {
    return direction * difference;
  }
  return direction * alphabet.compare(first.textContent, second.textContent);
}

function sortBy(header) {
  const wasAscending = header.ariaSort === "ascending";
  for (const other of header.parentElement.cells) {
    other.ariaSort = null;
  }
  let direction = 1;
  header.ariaSort = "ascending";
  if (wasAscending) {
    direction = -1;
    header.ariaSort = "descending";
  }
  const column = header.cellIndex;
  const sorted = [...rows].sort((first, second) => compareCells(first.cells[column], second.cells[column], direction));
  table.tBodies[0].append(...sorted);
  scroller.scrollTop = 0;
}

// Filtering. A trial's facts are pairs of a name and a value, in each way that the page writes them.

const FEW_MATCHES = 6;
const SEPARATORS = /^[\s,;:()…]+/;
const filter = make("input", { type: "search", placeholder: table.dataset.example, ariaLabel: "Filter the trials" });
const matchCount = make("span", { role: "status" });
const sharedFacts = readFacts(table);
const ownFacts = rows.map(readFacts);

function tidied(text) {
  return text.toLowerCase().replace(/\s+/g, " ").replace(/ ?= ?/g, "=").trim();
}

function readFacts(element) {
  return JSON.parse(element.dataset.facts).map(([name, value]) => ({ name: tidied(name), value: tidied(value) }));
}

function isSameValue(first, second) {
  if (first === "" || second === "") {
    return first === second;
  }
  return first === second || Number(first) === Number(second);
}

// "lr" also names "optimizer.lr" and "optimizer/lr".
function isNamed(fact, name) {
  return fact.name === name || fact.name.endsWith(`.${name}`) || fact.name.endsWith(`/${name}`);
}

function matchesWord(place, word) {
  const [name, ...rest] = word.split("=");
  const value = rest.join("=");
  const named = [...ownFacts[place], ...sharedFacts].filter((fact) => isNamed(fact, name));
  if (word.includes("=") && named.length > 0) {
    return value === "" || named.some((fact) => isSameValue(fact.value, value));
  }
  return ownFacts[place].some((fact) => fact.value.includes(word) || isSameValue(fact.value, word));
}

// A pasted value may hold spaces and commas, so a trial's own settings are looked for before the text is cut into words.
function pastedSetting(place, text) {
  let longest = "";
  for (const fact of [...ownFacts[place], ...sharedFacts]) {
    const setting = `${fact.name}=${fact.value}`;
    const following = text.slice(setting.length);
    const endsThere = following === "" || SEPARATORS.test(following);
    if (text.startsWith(setting) && endsThere && setting.length > longest.length) {
      longest = setting;
    }
  }
  return longest;
}

function matches(place, query) {
  let rest = query.replace(SEPARATORS, "");
  while (rest !== "") {
    let term = pastedSetting(place, rest);
    if (term === "") {
      term = rest.split(/[\s,;]/)[0];
      if (!matchesWord(place, term.replace(/[:)]+$/, ""))) {
        return false;
      }
    }
    rest = rest.slice(term.length).replace(SEPARATORS, "");
  }
  return true;
}

function applyFilter() {
  const query = tidied(filter.value).replace(/^winner( so far)?:/, "");
  const matching = [];
  rows.forEach((row, place) => {
    row.hidden = !matches(place, query);
    if (!row.hidden) {
      matching.push(place);
    }
  });
  for (const element of all("g[data-trial], g[data-marks], li[data-trial]")) {
    const place = element.dataset.trial ?? element.dataset.marks;
    element.classList.toggle("filtered", rows[place].hidden);
  }

  const isNarrowed = matching.length < rows.length;
  document.body.classList.toggle("few", isNarrowed && matching.length <= FEW_MATCHES);
  onlyMatch = null;
  if (isNarrowed && matching.length === 1) {
    onlyMatch = matching[0];
  }
  drawHighlights();

  matchCount.textContent = "";
  if (query !== "") {
    matchCount.textContent = `${matching.length} of ${rows.length} trials`;
  }
  scroller.scrollTop = 0;
}

// Setting up

document.body.append(tip);
scroller.before(filter, matchCount);
all("g[data-trial]").forEach(addReach);
for (const row of rows) {
  row.tabIndex = 0;
}
table.tHead.className = "sortable";
for (const header of table.tHead.rows[0].cells) {
  header.replaceChildren(make("button", { textContent: header.textContent, onclick: () => sortBy(header) }));
}

addEventListener("pointermove", onPointerMove);
addEventListener("pointerdown", onPointerDown);
addEventListener("click", onClick);
addEventListener("focusin", onFocus);
addEventListener("keydown", onKey);
addEventListener("scroll", hideTip);
filter.addEventListener("input", applyFilter);
addEventListener("pageshow", applyFilter); // Going back refills the box, and sends no input event.
