// Sorts a table of directions by a click on a heading, and filters it by the words in its box.
for (const section of document.querySelectorAll(".directions")) {
  const body = section.querySelector("tbody"), rows = [...body.rows];
  const filter = section.querySelector("input"), count = section.querySelector("output");
  const names = new Map(rows.map(row => [row, `${row.cells[0].textContent} ${row.cells[1].textContent}`.toLowerCase()]));

  function show() {
    const words = filter.value.toLowerCase().split(/\s+/);
    const shown = rows.filter(row => words.every(word => names.get(row).includes(word)));
    body.replaceChildren(...shown.slice(0, 200));  // thousands would take seconds to lay out
    count.value = shown.length > 200 ? `The first 200 of ${shown.length}` : `${shown.length} of ${rows.length}`;
  }

  for (const heading of section.querySelectorAll("th")) {
    heading.querySelector("button").addEventListener("click", () => {
      const isText = heading.classList.contains("text");
      const sign = heading.ariaSort ? (heading.ariaSort === "ascending" ? -1 : 1) : isText ? 1 : -1;
      for (const other of section.querySelectorAll("th")) other.ariaSort = null;
      heading.ariaSort = sign > 0 ? "ascending" : "descending";
      const text = row => row.cells[heading.cellIndex].textContent;
      const number = row => text(row) ? sign * parseFloat(text(row)) : Number.MAX_VALUE;  // blanks come last
      rows.sort((a, b) => isText ? sign * text(a).localeCompare(text(b)) : number(a) - number(b));
      show();
    });
  }
  filter.addEventListener("input", show);
  show();
}
