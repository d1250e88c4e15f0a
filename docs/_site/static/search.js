// Sphinx finds whole pages, and only those that have every word of the query. This puts rows of the
// symptoms first: those whose message is inside a pasted error, and then those with similar words.

const MOST_ROWS = 4;
// Shares of the query's weight: what a row needs to be shown, and to come before the pages.
const [LEAST_SHARE, GOOD_SHARE] = [0.3, 0.6];
const UNKNOWN_WEIGHT = 2.5;
const FILLERS = new Set(
  `a an the i my me is are was be it its of to in on at for and or but with when while why how what
   do does did get gets got use using this that than as so very much too keep keeps seem seems`.split(/\s+/),
);
// People describe one symptom in many ways. Each of these becomes the word that the rows use.
const SAME_MEANING = Object.entries({
  early: /\btoo (fast|soon|quickly)\b/g,
  hang: /\b(stuck|freez\w+|deadlock\w*|stall\w*|never (finish|return)\w*)\b/g,
  worse: /\b(drop(s|ped)?|f[ae]ll(s|en|ing)?|lower|degrad\w+|decay\w*|poor\w*|bad)\b/g,
  differ: /\b(different\w*|chang\w+|inconsistent|not (the )?same|not match\w*)\b/g,
  several: /\b(multi(ple)?(?=[- ]gpu)|(more|many|\d+|two|four|eight)(?= gpus))/g,
  one: /\b(single|1(?= gpu))\b/g,
  "out of memory": /\boom\b/g,
  memory: /\b(vram|ram)\b/g,
  slow: /\b(slower|slowly|slowdown|speed-?up|faster|fast)\b/g,
  move: /\b(improv\w+|converg\w+)\b/g,
  jump: /\bspik\w+/g,
  "warm up": /\bwarmup\b/g,
  data: /\bdata ?sets?\b/g,
  "times out": /\btimeout\b/g,
  idle: /\b(unused|not (being )?used)\b/g,
  same: /\bidentical\b/g,
  shrink: /\bsmaller\b/g,
  nothing: /\bno effect\b/g,
  "slow wait": /\bbottleneck\b/g,
  loader: /\bdata ?loader\b/g,
  syncbatchnorm: /\bsync ?(bn|batch norm)\b/g,
  "all data": /\b(entire|whole|full) data ?set\b/g,
  timer: /\btimings?\b/g,
  tracker: /\b(wandb|tensorboard|mlflow)\b/g,
  validation: /\b(eval|evaluat\w+|val|validat\w+)\b/g,
  score: /\bmetrics?\b/g,
  repeat: /\b(duplicat\w+|twice)\b/g,
  damaged: /\bcorrupt\w*/g,
  amp: /\b(mixed precision|autocast)\b/g,
  "learning rate": /\blr\b/g,
  batchnorm: /\b(batch norm\w*|bn)\b/g,
  ddp: /\bdistributeddataparallel\b/g,
  dp: /\bdataparallel\b/g,
  "mixture of experts": /\bmoe\b/g,
});

// A final "s" is dropped, since a message may say "1 argument" or "2 arguments".
const wordsOf = (text) =>
  ` ${(text.toLowerCase().match(/[a-z]+|\d+/g) || []).join(" ")} `.replaceAll("s ", " ");

// How many letters of the row's messages are in the query. "…" stands for a part that changes.
function quoted(row, query) {
  const words = wordsOf(query);
  const isIn = (message) => message.split("…").every((part) => words.includes(wordsOf(part)));
  const isPartOf = (message) => words.trim().includes(" ") && words.length > 12 && wordsOf(message).includes(words);
  return row.messages.filter((message) => isIn(message) || isPartOf(message)).join("").length;
}

function termsOf(text) {
  // A name such as WeightedRandomSampler also counts as its parts.
  const parted = text.replace(/\w*(Sampler|Loader)\b/g, (name) => `${name} ${name.split(/(?=[A-Z])/).join(" ")}`);
  const plain = parted.toLowerCase().replaceAll("n't", " not").replace(/\b(gpu|rank|cuda)[ :]0\b/g, (_, word) => `${word} ${word}0`);
  const same = SAME_MEANING.reduce((now, [word, others]) => now.replace(others, word), plain);
  const stemmer = new Stemmer();
  const words = (same.match(/[a-z][a-z0-9]*/g) || []).filter((word) => !FILLERS.has(word));
  return new Set(words.map((word) => stemmer.stemWord(word.replace(/^gpus$/, "gpu"))));
}

function findSymptoms(query) {
  const rows = SYMPTOMS.map((row) => ({
    ...row,
    // A heading such as "The job is slow" is a part of each symptom under it.
    inSymptom: termsOf(row.messages.length ? row.title : `${row.title} ${row.section}`),
    anywhere: termsOf(`${row.title} ${row.section} ${row.summary}`),
  }));
  // A word weighs more if few rows have it. One that no row has says little about any of them.
  const weight = (term) => {
    const having = rows.filter((row) => row.anywhere.has(term)).length;
    return having ? Math.log(rows.length / having) : UNKNOWN_WEIGHT;
  };
  const weights = new Map([...termsOf(query)].map((term) => [term, weight(term)]));
  const sum = (terms) => [...weights].reduce((total, [term, w]) => total + w * terms.has(term), 0);
  const scored = rows.map((row) => {
    // The symptom counts more than its cause and fix, and a short symptom more than a long one.
    const score = sum(row.anywhere) + (3 * sum(row.inSymptom)) / (1 + termsOf(row.title).size / 16);
    // Who has an error message usually pastes it. Who says "hangs" means a row about hangs.
    const factor = row.messages.length ? 0.7 : weights.has("hang") && row.inSymptom.has("hang") ? 2 : 1;
    return {
      ...row,
      quoted: quoted(row, query),
      share: sum(row.inSymptom) && sum(row.anywhere) / sum(weights),
      score: factor * score,
    };
  });
  // An error that we do not know shares a word or two with some row, and that row is no fix for it.
  const least = /[a-z](Error|Exception)\b/.test(query) ? GOOD_SHARE : LEAST_SHARE;
  return scored
    .filter((row) => row.quoted || row.share >= least)
    .sort((a, b) => b.quoted - a.quoted || b.score - a.score)
    .slice(0, MOST_ROWS);
}

// This listener is added before Sphinx's own, which starts the search.
document.addEventListener("DOMContentLoaded", () => {
  const sphinxSearch = Search._performSearch;
  Search._performSearch = (query, ...rest) => {
    const found = findSymptoms(query);
    const rows = found.toReversed().map((row) => {
      const title = Object.assign(document.createElement("b"), { textContent: row.title }).innerHTML;
      return ["docs/symptoms", title, row.anchor, row.summary, 100, "", "symptom"];
    });
    const pages = sphinxSearch(query, ...rest);
    const isGood = found.some((row) => row.quoted || row.share >= GOOD_SHARE);
    return isGood ? [...pages, ...rows] : [...rows, ...pages]; // The last result is shown first.
  };
  const link = '<a href="docs/symptoms.html">the symptoms</a>';
  const advice = `<p class="search-advice">Not what you need? Look through ${link}, or paste one line of your error.</p>`;
  document.getElementById("search-results").insertAdjacentHTML("afterend", advice);
});
