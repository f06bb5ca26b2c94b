// The frame of every view: the theme, the language, copying a command, and the way back after a restart.

document.documentElement.style.colorScheme = localStorage.getItem("seetune theme") ?? "";

async function reopenWith(name, value) {
  await draft.settled;
  const url = new URL(location.href);
  url.searchParams.set(name, value);
  location.replace(url);
}

function switchTheme() {
  const usual = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const { style } = document.documentElement;
  const wanted = (style.colorScheme || usual) === "dark" ? "light" : "dark";
  style.colorScheme = wanted === usual ? "" : wanted;
  localStorage.setItem("seetune theme", style.colorScheme);
}

async function copy(button) {
  // The clipboard is closed to a page that a proxy serves without https, so the text is selected too.
  getSelection().selectAllChildren(button.previousElementSibling);
  if (!navigator.clipboard || !button.dataset.copied) return;
  await navigator.clipboard.writeText(button.dataset.copy);
  button.dataset.label ??= button.textContent;
  button.textContent = button.dataset.copied;
  setTimeout(() => (button.textContent = button.dataset.label), 1500);
}

addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (button?.id === "theme") switchTheme();
  else if (button?.dataset.language) reopenWith("lang", button.dataset.language);
  else if (button?.dataset.copy) copy(button);
});

addEventListener("submit", (event) => {
  if (event.target.id !== "restarted") return;
  event.preventDefault();
  const [, token] = event.target.querySelector("input").value.match(/token=([^&\s]+)/);
  reopenWith("token", decodeURIComponent(token));
});
