// Turns a JSON Schema into fields. Each is `{ node, read }`, and reads as undefined if left empty.

import { element, parse, pretty, text } from "./dom.js";

// Deeper objects, as in a recursive schema, are written as JSON.
const DEEPEST = 3;
const LIKE_JSON = /^([[{"]|(true|false|null|-?(0|[1-9]\d*)(\.\d+)?)$)/;
let lastId = 0;

// Follows references, and takes "X or null" for X.
function plain(schema, root) {
  for (let hops = 0; hops < 16 && schema instanceof Object; hops++) {
    const { $ref, anyOf, allOf, ...rest } = schema;
    const others = Array.isArray(anyOf ?? allOf) ? (anyOf ?? allOf).filter((each) => each?.type !== "null") : [];
    if (typeof $ref === "string") {
      schema = { ...$ref.split("/").slice(1).reduce((at, key) => at?.[key], root), ...rest };
    } else if (others.length === 1) {
      schema = { ...others[0], ...rest, nullable: Boolean(anyOf?.length > 1) };
    } else {
      const types = [schema.type].flat().filter((each) => each !== "null");
      return { ...schema, type: types.length === 1 ? types[0] : undefined };
    }
  }
  return {};
}

// Each is a value and its label.
function choicesOf(schema) {
  const label = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const titled = schema.oneOf ?? schema.anyOf;
  if (Array.isArray(schema.enum)) return schema.enum.map((each, at) => [each, schema.enumNames?.[at] ?? label(each)]);
  if (Array.isArray(titled) && titled.every((each) => each?.const !== undefined)) {
    return titled.map((each) => [each.const, each.title ?? label(each.const)]);
  }
  return schema.const === undefined ? null : [[schema.const, label(schema.const)]];
}

function select(choices, { default: usual }, required) {
  const options = choices.map(([value, label]) => new Option(label, label || " ", false, value === usual));
  const node = element("select", { required }, new Option("", ""), options);
  return { node, read: () => choices[node.selectedIndex - 1]?.[0] };
}

function checkbox({ default: usual }) {
  const node = element("input", { type: "checkbox", checked: usual === true });
  return { node, read: () => node.checked };
}

function number(schema, required) {
  const node = element("input", { type: "number", required, step: schema.type === "integer" ? 1 : "any" });
  if (Number.isSafeInteger(schema.minimum)) node.min = schema.minimum;
  if (Number.isSafeInteger(schema.maximum)) node.max = schema.maximum;
  node.value = schema.default == null ? "" : JSON.stringify(schema.default);
  const read = () => (/^-?[1-9]\d*$/.test(node.value) ? parse(node.value) : node.valueAsNumber);
  return { node, read: () => (node.value ? read() : undefined) };
}

function string(schema, required) {
  if (schema.format === "password") {
    const node = element("input", { type: "password", required, autocomplete: "off" });
    return { node, read: () => node.value || undefined };
  }
  const node = element("textarea", { rows: 1, required, placeholder: schema.format ?? "" });
  node.value = schema.default ?? "";
  // As in a one-line field. Shift and Enter make a new line.
  node.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    node.form.querySelector("button[type=submit]").click();
  };
  return { node, read: () => node.value || undefined };
}

function json(schema, required) {
  const asText = [schema.anyOf].flat().find((each) => each?.type === "string");
  const examples = { array: "JSON, such as [1, 2]", object: 'JSON, such as {"a": 1}' };
  const placeholder = examples[schema.type] ?? (asText ? "Text or JSON" : "JSON");
  const value = schema.default == null ? "" : pretty(schema.default);
  const node = element("textarea.code", { rows: 2, required, value, placeholder, spellcheck: false });
  const read = () => {
    const written = node.value.trim();
    if (!written) return undefined;
    // A Decimal takes text too, and so keeps the digits that a float would lose.
    const isLong = /^-?\d+\.\d+$/.test(written) && written.length > 16 && `${+written}` !== written;
    return asText && (isLong || !LIKE_JSON.test(written)) ? written : parse(written);
  };
  node.oninput = () => {
    try {
      read();
      node.setCustomValidity("");
    } catch (error) {
      node.setCustomValidity(`This is not JSON: ${error.message}`);
    }
  };
  return { node, read };
}

function several(choices, { default: usual }, required) {
  const boxes = choices.map(([value]) => checkbox({ default: Array.isArray(usual) && usual.includes(value) }));
  const labels = boxes.map((box, at) => element("label.tick", {}, box.node, String(choices[at][1])));
  const read = () => {
    const chosen = choices.filter((_, at) => boxes[at].read()).map(([value]) => value);
    return chosen.length || required || usual?.length ? chosen : undefined;
  };
  return { node: element("div.row", {}, labels), read, isGroup: true };
}

function control(schema, required, root, depth) {
  const choices = choicesOf(schema), items = schema.type === "array" && choicesOf(plain(schema.items, root));
  if (choices) return select(choices, schema, required);
  if (items) return several(items, schema, required);
  if (schema.type === "boolean") {
    const isSet = required || typeof schema.default === "boolean";
    return isSet ? checkbox(schema) : select([[true, "true"], [false, "false"]], schema, false);
  }
  if (schema.type === "integer" || schema.type === "number") return number(schema, required);
  if (schema.type === "string") return string(schema, required);
  if (schema.properties && required && depth < DEEPEST) return { ...fields(schema, root, depth + 1), isGroup: true };
  return json(schema, required);
}

function field(name, given, isListed, root, depth) {
  const schema = plain(given, root), required = isListed && !schema.nullable;
  const { node, read, isGroup } = control(schema, required, root, depth);
  // A title that only capitalises the name says less than the name does.
  const addsMeaning = String(schema.title ?? name).toLowerCase() !== name.toLowerCase().replaceAll("_", " ");
  const caption = schema.title && addsMeaning && schema.title !== given?.$ref?.split("/").pop() ? schema.title : name;
  const id = `field-${++lastId}`, note = !required && text("span.hint", "optional");
  const hint = schema.description && element("p.hint", { id: `${id}-hint`, textContent: schema.description });
  const value = () => (read() === undefined && isListed ? null : read());
  if (isGroup) return { node: element("fieldset", {}, text("legend", caption), hint, node), read: value };
  node.id = id;
  if (hint) node.setAttribute("aria-describedby", hint.id);
  const label = element("label", { htmlFor: id, textContent: caption });
  const isTick = node.type === "checkbox";
  const parts = isTick ? element("div.tick", {}, node, label) : [element("div.caption", {}, label, note), node];
  return { node: element("div.field", {}, parts, hint), read: value };
}

export function fields(given, root = given, depth = 0) {
  const schema = plain(given, root), required = new Set(Array.isArray(schema.required) ? schema.required : []);
  if (!schema.properties && (schema.additionalProperties || schema.oneOf || schema.anyOf || schema.allOf)) {
    const whole = field("arguments", { type: "object" }, false, root, depth);
    return { node: whole.node, read: () => whole.read() ?? {} };
  }
  const all = Object.entries(schema.properties ?? {}).map(([name, each]) => ({
    name,
    ...field(name, each, required.has(name), root, depth),
  }));
  return {
    node: element("div.fields", {}, all.map(({ node }) => node)),
    read: () => Object.fromEntries(all.map(({ name, read }) => [name, read()]).filter(([, it]) => it !== undefined)),
  };
}
