// The Data view: paging without leaving the page, parts that follow the check, and the selects that map fields.
{
  const WISHES = ["only", "page", "row"];
  const rows = () => document.getElementById("data-rows");
  const parts = () => document.querySelectorAll(".data-columns > [data-part]");
  const askedAt = new WeakMap();
  let data, wasAsked = new URLSearchParams(location.search).has("row");

  /** Returns the address with the wishes of `from`, and without its own. */
  const withWishes = (address, from) => {
    const url = new URL(address, location.href), wishes = new URLSearchParams(from);
    for (const name of WISHES) {
      if (wishes.has(name)) url.searchParams.set(name, wishes.get(name));
      else url.searchParams.delete(name);
    }
    return url;
  };

  const markFilter = () => {
    const only = new URLSearchParams(location.search).get("only") ?? "";
    for (const link of document.querySelectorAll("[data-only]")) link.ariaCurrent = link.dataset.only === only || null;
  };

  const followAddress = () => {
    rows().dataset.part = withWishes(rows().dataset.part, location.search);
    rows().setAttribute("aria-busy", "true");
    refresh(rows());
    markFilter();
  };

  const goTo = (wishes) => {
    history.pushState(null, "", withWishes(location.href, wishes));
    wasAsked = true;
    followAddress();
  };

  const showAsked = () => {
    const asked = rows().querySelector(".asked");
    if (asked || rows().getBoundingClientRect().top < 0 || rows().getBoundingClientRect().top > innerHeight / 2) {
      (asked ?? rows()).scrollIntoView();
    }
    if (!document.activeElement.matches("[data-only], #row")) (asked ?? rows()).focus({ preventScroll: true });
    wasAsked = false;
  };

  addEventListener("popstate", () => rows() && followAddress());

  addEventListener("click", (event) => {
    const link = event.target.closest(".data-columns a[href]"), undo = event.target.closest("[data-unmaps]");
    if (undo) {
      undo.closest("details").querySelector("summary").focus();
      draft.change(undo.dataset.unmaps);
    }
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    goTo(link.search);
  }, true);

  addEventListener("submit", (event) => {
    if (event.target.id !== "go-to-row") return;
    event.preventDefault();
    goTo({ row: event.target.elements.row.valueAsNumber });
  });

  addEventListener("change", ({ target }) => target.dataset.maps && draft.change(target.dataset.maps, { use: target.value }));

  // Other data starts at its first page.
  document.addEventListener("draft", () => {
    const before = data;
    data = draft.values.dataset ?? "";
    if (!rows() || before === undefined || before === data) return;
    if (rows().contains(document.activeElement)) rows().focus();  // the button that has chosen it will go
    history.replaceState(null, "", withWishes(location.href, ""));
    followAddress();
  });

  addEventListener("shown", ({ target }) => {
    if (!target.matches(".data-columns > [data-part]")) return;
    for (const select of target.querySelectorAll("[data-use]")) select.value = select.dataset.use;
    if (target === rows() && wasAsked && target.querySelector("#cards")) showAsked();
    markFilter();
    const stageOf = (part) => part.querySelector("[data-stage]")?.dataset.stage, stage = stageOf(target);
    for (const part of stage ? parts() : []) {
      if (!stageOf(part) || stageOf(part) === stage || askedAt.get(part) === stage) continue;
      askedAt.set(part, stage);
      refresh(part);
    }
  });
}
