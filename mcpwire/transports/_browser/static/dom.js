// Builds elements. A string only ever becomes a text node, so nothing from a server can be markup.

export const byId = (id) => document.getElementById(id);

// `kind` is a tag and its classes, such as "p.hint". Children that are absent are left out.
export function element(kind, properties = {}, ...children) {
  const [tag, ...classes] = kind.split(".");
  const node = Object.assign(document.createElement(tag), properties);
  node.classList.add(...classes);
  node.append(...children.flat().filter(Boolean));
  return node;
}

export const text = (kind, value) => element(kind, { textContent: value ?? "" });
export const button = (label, onclick, kind = "button.plain") => element(kind, { type: "button", onclick }, label);
export const clock = (date = new Date()) => date.toLocaleTimeString([], { hourCycle: "h23" });

// JSON.parse would round an id of 19 digits, and the console would then send or show another.
export function parse(json) {
  const exact = (_, value, context) =>
    typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER && JSON.rawJSON
      ? JSON.rawJSON(context.source)
      : value;
  return JSON.parse(json, exact);
}

export const pretty = (value) => JSON.stringify(value, null, 2);
