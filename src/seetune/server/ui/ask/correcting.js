// A button with data-start puts that text into the answer of its form.
addEventListener("click", ({ target }) => {
  const button = target.closest("[data-start]");
  if (!button) return;
  button.form.elements.answer.value = button.dataset.start;
  button.form.elements.answer.focus();
});
