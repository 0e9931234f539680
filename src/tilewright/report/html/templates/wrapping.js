// A browser breaks lines after hyphens, which splits a flag such as -DSIZE=4, and no CSS property stops that.
// So such a word gets a box of its own. So does a long name, which may then break after an underscore.
const NEEDS_BOX = /-|\S{20}/;

function keepWordsWhole(root) {
  for (const element of root.querySelectorAll("code, pre.wrapped, .message, td.text > div")) {
    if (element.children.length || !NEEDS_BOX.test(element.textContent)) continue;
    const pieces = element.textContent.split(/(\s+)/);
    element.replaceChildren();
    for (const piece of pieces) element.append(NEEDS_BOX.test(piece) ? boxed(piece) : piece);
  }
}

function boxed(word) {
  const box = Object.assign(document.createElement("span"), { className: "word" });
  for (const part of word.match(/[^_]*_+|[^_]+/g)) box.append(part, document.createElement("wbr"));
  return box;
}

keepWordsWhole(document);
