const byId = (id) => document.getElementById(id);
const sum = (items, value) => items.reduce((total, item) => total + (value(item) ?? 0), 0);

// A list of the groups of items with the same key, in the order in which the keys first occur.
function grouped(items, key) {
  const groups = new Map();
  for (const item of items) {
    const name = key(item);
    if (!groups.has(name)) groups.set(name, []);
    groups.get(name).push(item);
  }
  return [...groups.values()];
}

// Children that are strings become text nodes, so no name is ever read as HTML. A false child is left out.
function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node[name] = value;
    else if (value != null) node.setAttribute(name, value);
  }
  for (const child of children.flat(2)) if (child) node.append(child);
  return node;
}
const element = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const shape = (tag, attributes, ...children) => filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const refill = (node, ...children) => filled((node.replaceChildren(), node), {}, children);

// A long name may break after each of its slashes.
const breakable = (name) => name.split(/(?<=\/)/).flatMap((part) => [part, element("wbr", {})]);

function whenDataIsRead(start) {
  const stored = JSON.parse(byId("data").textContent);
  if (!stored.gzip) return start(stored);
  const bytes = Uint8Array.from(atob(stored.gzip), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json().then(start);
}

let printing = false;

// Charts are drawn for their width, so again when that changes, and for paper.
function redrawOnResize(draw) {
  let width = innerWidth;
  const forPaper = (wanted) => {
    printing = wanted;
    draw();
  };
  addEventListener("resize", () => {
    if (width !== innerWidth) draw();
    width = innerWidth;
  });
  addEventListener("beforeprint", () => forPaper(true));
  addEventListener("afterprint", () => forPaper(false));
}

addEventListener("beforeprint", () => {
  const closed = document.querySelectorAll("details:not([open])");
  for (const details of closed) details.open = true;
  addEventListener("afterprint", () => closed.forEach((details) => (details.open = false)), { once: true });
});

// The newer clipboard API is refused inside a notebook's frame.
for (const button of document.querySelectorAll("button.copy")) {
  button.onclick = () => {
    getSelection().selectAllChildren(button.previousElementSibling);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  };
  button.onblur = () => (button.textContent = "Copy");
}
