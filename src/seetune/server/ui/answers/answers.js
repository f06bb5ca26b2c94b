// The list of runs closes as a menu does.
{
  const openList = () => document.querySelector(".run-chooser[open]");

  for (const kind of ["click", "focusin"]) {
    addEventListener(kind, ({ target }) => target.closest?.(".run-chooser") || openList()?.removeAttribute("open"));
  }

  addEventListener("keydown", ({ key }) => {
    if (key !== "Escape") return;
    openList()?.querySelector("summary").focus();
    openList()?.removeAttribute("open");
  });
}

// Rows may come after their page, when the browser no longer looks for the place that the address names. And a command
// that has just been started takes the focus, since its button goes.
{
  let wanted = location.hash === "#rows" ? "rows" : null;

  addEventListener("submit", ({ target }) => target.matches(".starter") && (wanted = "at-work"));

  addEventListener("shown", () => {
    const place = wanted && document.getElementById(wanted);
    if (!place) return;
    wanted = null;
    place.focus({ preventScroll: true });
    place.scrollIntoView({ block: place.id === "rows" ? "start" : "nearest" });
  });
}
