// The draft: the YAML that a tab's Data and Train views work on. The tab keeps it, over reloads and restarts.
//
// <input data-key="KEY">          shows and sets that key. An empty value removes it. It may also be a select.
// <textarea data-draft>           shows and sets the whole text.
// <button data-changes="JSON">    sets the keys of that object.

const TYPING_SECONDS = 0.5;

const draft = {
  place: `seetune draft ${location.pathname.replace(/[^/]*$/, "")} ${document.querySelector("meta[name=folder]").content}`,
  values: {},
  /** Edits wait for each other, since each builds on the text that the one before has left. */
  settled: Promise.resolve(),
  waiting: 0,
  /** Whether the parts may show something for another text. */
  hasChanged: false,

  get text() {
    return sessionStorage.getItem(this.place);
  },

  set text(text) {
    this.hasChanged ||= text !== this.text;
    sessionStorage.setItem(this.place, text);
  },

  /** Sets the keys of an object to its values. */
  edit(changes = {}) {
    const fields = Object.entries(changes).flatMap(([key, value]) => [["key", key], ["value", value]]);
    return this.change(document.body.dataset.drafts, fields);
  },

  /** Posts to an address that answers with a new draft. */
  change(address, fields = []) {
    const send = async () => {
      const before = this.text, answer = await post(address, fields);
      if (answer && this.text === before) show(document.getElementById("failures"), answer);
      else if (answer) await send();  // it has been typed in meanwhile
    };
    this.waiting++;
    return (this.settled = this.settled.then(send).catch(reportError).then(() => this.waiting--));
  },

  take({ text, values }) {
    this.text = text;
    this.values = values ?? this.values;
    this.fill(document);
    for (const part of this.hasChanged ? document.querySelectorAll("[data-follows-draft]") : []) {
      part.setAttribute("aria-busy", "true");
      refresh(part);
    }
    this.hasChanged = false;
    document.dispatchEvent(new CustomEvent("draft"));
  },

  fill(element) {
    for (const field of element.querySelectorAll("[data-key]")) {
      const value = this.values[field.dataset.key] ?? "";
      if (typing.has(field)) continue;
      if (field.options && ![...field.options].some((option) => option.value === value)) field.add(new Option(value));
      field.value = value;
    }
    for (const area of element.querySelectorAll("[data-draft]")) if (this.text !== null) rewrite(area, this.text);
  },
};

/** Replaces only what differs, so that the cursor stays where it was put. */
function rewrite(area, text) {
  const old = area.value, most = Math.min(old.length, text.length);
  let start = 0, end = 0;
  while (start < most && old[start] === text[start]) start++;
  while (start + end < most && old.at(-1 - end) === text.at(-1 - end)) end++;
  if (old !== text) area.setRangeText(text.slice(start, text.length - end), start, old.length - end, "preserve");
}

/** The fields with text that the draft does not have yet. */
const typing = new Set();
let typingTimer;

/** From now on the field shows the draft again, also if its edit has failed, or if it was typed back to what it was. */
async function endTyping(field) {
  const value = field.value;
  await draft.settled;
  if (field.value === value && typing.delete(field)) draft.fill(field.parentNode);
}

addEventListener("input", ({ target }) => {
  if (target.dataset.key) typing.add(target);
  if (!("draft" in target.dataset)) return;
  draft.text = target.value;
  clearTimeout(typingTimer);
  typingTimer = setTimeout(() => draft.edit(), 1000 * TYPING_SECONDS);
});

addEventListener("change", ({ target }) => {
  if (!target.dataset.key) return;
  draft.edit({ [target.dataset.key]: target.value });
  endTyping(target);
});

// A window that loses the focus leaves it in the field, and sends no change.
addEventListener("focusout", ({ target }) => typing.has(target) && target !== document.activeElement && endTyping(target));

addEventListener("shown", ({ target }) => draft.fill(target));

addEventListener("click", async (event) => {
  const link = event.target.closest("a[href]"), changes = event.target.closest("[data-changes]")?.dataset.changes;
  if (changes) draft.edit(JSON.parse(changes));
  // The edits must arrive before the page goes.
  if (!link || !draft.waiting || event.ctrlKey || event.metaKey || event.shiftKey || event.defaultPrevented) return;
  event.preventDefault();
  await draft.settled;
  location.assign(link.href);
});
