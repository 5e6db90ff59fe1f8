// All elements are created here. Strings become text nodes, so data is never parsed as markup.

const handlersByElement = new WeakMap();

function setHandlers(element, handlers) {
  for (const name of Object.keys(handlersByElement.get(element) ?? {})) element[name] = null;
  handlersByElement.set(Object.assign(element, handlers), handlers);
}

function populateElement(element, attributes, children) {
  const handlers = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) handlers[name] = value;
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  setHandlers(element, handlers);
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false && child !== ""));
  return element;
}

// The conventional hyperscript signature: h(tag, attributes, ...children).
export const h = (tag, attributes = {}, ...children) => populateElement(document.createElement(tag), attributes, children);

export const createSvg = (tag, attributes = {}, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Updates the existing nodes in place, so that a refresh preserves the focus and the text selection.
// A node is matched by its `data-key`, or else by its index.
export function renderInto(parent, ...children) {
  patchChildren(parent, [...h("div", {}, ...children).childNodes]);
}

const getNodeKey = (node, index) => `${node.nodeName} ${node.dataset?.key ?? `#${index}`}`;

function patchChildren(parent, newNodes) {
  const oldNodes = [...parent.childNodes];
  const oldNodesByKey = new Map(oldNodes.map((node, index) => [getNodeKey(node, index), node]));
  const nodes = newNodes.map((node, index) => {
    const oldNode = oldNodesByKey.get(getNodeKey(node, index));
    oldNodesByKey.delete(getNodeKey(node, index));
    return oldNode ? patchNode(oldNode, node) : node;
  });
  const retainedNodes = new Set(nodes);
  for (const node of oldNodes) if (!retainedNodes.has(node)) node.remove();
  nodes.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
}

function patchNode(oldNode, newNode) {
  if (oldNode instanceof Text) {
    if (oldNode.data !== newNode.data) oldNode.data = newNode.data;
    return oldNode;
  }
  for (const { name } of [...oldNode.attributes]) if (!newNode.hasAttribute(name)) oldNode.removeAttribute(name);
  for (const { name, value } of newNode.attributes) if (oldNode.getAttribute(name) !== value) oldNode.setAttribute(name, value);
  if (oldNode.type === "checkbox") oldNode.checked = newNode.checked;
  setHandlers(oldNode, handlersByElement.get(newNode));
  patchChildren(oldNode, [...newNode.childNodes]);
  return oldNode;
}
