// The draft: the YAML that a tab's Data and Train views work on. The tab keeps it, over reloads and restarts.
//
// <input data-key="KEY">   shows and sets that key. An empty value removes it. It may also be a select or a checkbox.
// <textarea data-draft>    shows and sets the whole text.

const TYPING_SECONDS = 0.5;

const draft = {
  place: `seetune draft ${location.pathname.replace(/[^/]*$/, "")} ${document.querySelector("meta[name=folder]").content}`,
  values: {},
  /** Edits wait for each other, since each builds on the text that the one before has left. */
  settled: Promise.resolve(),
  announced: null,

  get text() {
    return sessionStorage.getItem(this.place);
  },

  /** Sets the keys of an object to its values. */
  edit(changes = {}) {
    const fields = Object.entries(changes).flatMap(([key, value]) => [["key", key], ["value", value]]);
    const send = async () => {
      const before = this.text, answer = await post(document.body.dataset.drafts, fields);
      if (answer && this.text === before) show(document.getElementById("failures"), answer);
      else if (answer) await send();  // it has been typed in meanwhile
    };
    return (this.settled = this.settled.then(send));
  },

  take({ text, values }) {
    sessionStorage.setItem(this.place, text);
    this.values = values ?? this.values;
    this.fill(document);
    if (this.announced !== null && this.announced !== text) {
      for (const part of document.querySelectorAll("[data-follows-draft]")) {
        part.setAttribute("aria-busy", "true");
        refresh(part);
      }
    }
    this.announced = text;
    document.dispatchEvent(new CustomEvent("draft"));
  },

  fill(element) {
    for (const field of element.querySelectorAll("[data-key]")) {
      const value = this.values[field.dataset.key] ?? "";
      if (field.type === "checkbox") field.checked = value === "true";
      else if (field.type === "radio") field.checked = value === field.value;
      else if (!typing.has(field)) {
        if (field.options && ![...field.options].some((option) => option.value === value)) field.add(new Option(value));
        field.value = value;
      }
    }
    for (const area of element.querySelectorAll("[data-draft]")) {
      if (this.text !== null && area.value !== this.text) area.value = this.text;
    }
  },
};

/** The fields with text that the draft does not have yet. */
const typing = new Set();
let typingTimer;

addEventListener("input", ({ target }) => {
  if (target.dataset.key) typing.add(target);
  if (!("draft" in target.dataset)) return;
  sessionStorage.setItem(draft.place, target.value);
  clearTimeout(typingTimer);
  typingTimer = setTimeout(() => draft.edit(), 1000 * TYPING_SECONDS);
});

addEventListener("change", async ({ target }) => {
  if (!target.dataset.key) return;
  const value = target.value;
  await draft.edit({ [target.dataset.key]: target.type === "checkbox" ? target.checked : value });
  if (target.value === value) typing.delete(target);
});

addEventListener("shown", ({ target }) => draft.fill(target));

// Leaving a field for a link sends its edit, which must arrive before the page goes.
addEventListener("click", async (event) => {
  const link = event.target.closest("a[href]");
  if (!link || !typing.size || event.ctrlKey || event.metaKey || event.defaultPrevented) return;
  event.preventDefault();
  await draft.settled;
  location.assign(link.href);
});
