// This file fills the side panel with a part's attrs, weights, shapes and neighbours.

const PAGE = 50; // A list starts with this many entries.
const TENSOR_HEADINGS = { weight: "Weights", in: "Inputs", out: "Outputs" };
const HEADINGS = ["Attributes", "Weights", "Inputs", "Outputs", "Node"];

/** Fills the panel for a part, or empties it. `actions` has `goTo(part)` and `toggle(group)`. */
function showDetails(graph, part, actions) {
  const details = byId("details");
  const hadFocus = details.contains(document.activeElement);
  details.hidden = !part;
  details.replaceChildren(...(part ? detailsOf(graph, part, actions) : []));
  details.scrollTop = 0;
  // The button that was pressed is gone, and the keys would otherwise go nowhere.
  if (hadFocus) byId("canvas").focus({ preventScroll: true });
}

function detailsOf(graph, part, { goTo, toggle }) {
  const path = groupsAround(part).flatMap((group) => [
    button({ class: "link" }, [group.title], () => goTo(group)),
    " › ",
  ]);
  const top = [htmlElement("h2", {}, [titleOf(part)])];
  if (part.children.length) {
    top.push(button({ class: "action" }, [part.isOpen ? "Close" : "Open"], () => toggle(part)));
  }
  // A group's caption says more than its details do, so the panel shows both. Of a node's caption,
  // only the share of the time is new.
  const captions = part.children.length
    ? part.lines
    : part.share === null
      ? []
      : part.lines.slice(-1);
  const { facts, sections } = sortDetails([...captions, ...part.details], part.weightNames);
  const headings = HEADINGS.filter((heading) => sections.has(heading));
  return [
    htmlElement("div", { class: "path" }, path),
    htmlElement("div", { class: "top" }, top),
    htmlElement("div", { class: "name" }, [part.name]),
    ...facts,
    ...headings.map((heading) => sectionOf(heading, sections.get(heading))),
    ...neighbours(graph, part, "Fed by", "source", "target", goTo),
    ...neighbours(graph, part, "Feeds", "target", "source", goTo),
  ];
}

/** Sorts the lines of details.py under headings. A line of any other form is a plain fact. */
function sortDetails(lines, weightNames) {
  const [facts, sections] = [[], new Map()];
  const piece = (text, look = "") => htmlElement("div", { class: look }, [text]);
  let rows = facts;
  for (const line of lines) {
    const tensor = line.match(/^(weight|in|out): (.*?) {2}(\w+[[<].*)$/);
    const attr = line.match(/^(\w+) = (.*)$/);
    if (tensor) {
      const [, role, name, type] = tensor;
      const isWeight = role === "in" && weightNames.includes(name);
      rows = ensure(sections, TENSOR_HEADINGS[isWeight ? "weight" : role], () => []);
      rows.push(
        htmlElement("div", { class: "row" }, [htmlElement("b", {}, [type]), piece(name, "faint")]),
      );
    } else if (line.startsWith("node ")) {
      // In an exported model this name is long and says little, so it comes last.
      sections.set("Node", [piece(line.slice("node ".length), "row")]);
    } else if (attr) {
      rows = ensure(sections, "Attributes", () => []);
      rows.push(
        htmlElement("div", { class: "row pair" }, [piece(attr[1], "faint"), piece(attr[2])]),
      );
    } else if (line.startsWith("  ") && rows.length) {
      rows.at(-1).append(piece(line.trim()));
    } else {
      if (!/^and [\d,]+ more$/.test(line)) rows = facts;
      if (rows === facts && facts.some((fact) => fact.textContent === line)) continue;
      rows.push(piece(line, line.startsWith("cannot run") ? "row alarm" : "row"));
    }
  }
  return { facts, sections };
}

function sectionOf(heading, rows) {
  return htmlElement("section", { "aria-label": heading }, [
    htmlElement("h3", {}, [heading]),
    ...rows,
  ]);
}

/** Lists the boxes at the `far` end of the links whose `near` end is in a part. */
function neighbours(graph, part, heading, far, near, goTo) {
  const links = graph.links.filter(
    (link) => contains(part, link[near]) && !contains(part, link[far]),
  );
  if (!links.length) return [];
  const list = htmlElement("div");
  fillInPages(
    list,
    groupBy(links, (link) => graph.shownAs(link[far])),
    (some) => {
      const other = graph.shownAs(some[0][far]);
      const tensors = [...new Set(some.map((link) => link.tensor))].filter(Boolean);
      return entryOf(
        other,
        labelOf(tensors).map(({ text }) => text),
        () => goTo(other),
      );
    },
  );
  return [sectionOf(heading, [list])];
}

function entryOf(part, lines, onClick) {
  const shown = lines.filter((line) => line && line !== part.title);
  const pieces = shown.map((line) => htmlElement("span", { class: "faint" }, [line]));
  const title = htmlElement("b", {}, [titleOf(part)]);
  return button({ class: "entry", title: part.name }, [title, ...pieces], onClick);
}

/** Lists the first items, with a button for more. Returns a function that lists up to a count. */
function fillInPages(list, items, render) {
  let shown = 0;
  const more = button({ class: "entry more" }, [], () => {
    const first = shown;
    showUpTo(shown + 4 * PAGE);
    list.children[first].focus({ preventScroll: true });
  });
  const showUpTo = (count) => {
    more.remove();
    for (; shown < Math.min(count, items.length); shown++) list.append(render(items[shown], shown));
    more.textContent = `and ${numbers.format(items.length - shown)} more…`;
    if (shown < items.length) list.append(more);
  };
  list.replaceChildren();
  showUpTo(PAGE);
  return showUpTo;
}
