// These helpers make elements. A string child becomes a text node, so it is never markup.

function htmlElement(tag, attributes = {}, children = []) {
  return filled(document.createElement(tag), attributes, children);
}

function svgElement(tag, attributes = {}, children = []) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children) element.append(child);
  return element;
}

function button(attributes, children, onClick) {
  const element = htmlElement("button", attributes, children);
  element.addEventListener("click", onClick);
  return element;
}

function byId(id) {
  return document.getElementById(id);
}
