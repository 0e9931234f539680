// Only the first rows are in the document, since a browser is slow to lay out many thousands.
for (const box of document.querySelectorAll(".sortable")) {
  const { columns, order, marked } = JSON.parse(box.querySelector("script").textContent);
  const body = box.querySelector("tbody"), heads = box.querySelectorAll("th"), more = box.querySelector(".more");
  let shown = body.rows.length;
  const draw = () => {
    body.replaceChildren();
    for (const row of order.slice(0, shown)) {
      const line = body.insertRow();
      line.classList.toggle("marked", row === marked);
      for (const { texts, cells, style } of columns) {
        let cell = Object.assign(line.insertCell(), { className: style });
        if (style === "link") cell = cell.appendChild(Object.assign(document.createElement("a"), { href: `#problem-${row + 1}` }));
        if (style === "text") cell = cell.appendChild(document.createElement("div"));
        cell.textContent = texts[cells[row]] ?? "";
      }
    }
    keepWordsWhole(body);
    more.hidden = shown >= order.length;
  };
  heads.forEach((head, place) => head.addEventListener("click", () => {
    const sign = head.ariaSort === "ascending" ? -1 : 1, { cells } = columns[place];
    heads.forEach(each => each.removeAttribute("aria-sort"));
    head.ariaSort = sign > 0 ? "ascending" : "descending";
    // Empty cells go last either way.
    order.sort((a, b) => (cells[a] < 0) - (cells[b] < 0) || sign * (cells[a] - cells[b]));
    draw();
  }));
  more.addEventListener("click", () => { shown *= 4; draw(); });
}
