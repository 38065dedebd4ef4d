// The last two minutes of /metrics, and the rates and latencies that follow from them.

const WINDOW_S = 120;
const SAMPLE = /^(torchless_\w+)(?:\{(.*)\})? (\S+)/;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;

let readings = [];

export function record(text) {
  const reading = { time: performance.now() / 1000, samples: text.split("\n").flatMap(parseLine) };
  readings = [...readings.filter(({ time }) => time >= reading.time - WINDOW_S), reading];
}

/** The latest value, summed over its labels. */
export function latest(name) {
  const samples = readings.at(-1)?.samples.filter((sample) => sample.name === name);
  return samples?.reduce((total, { value }) => total + value, 0);
}

/**
 * The calls of one module, or of all: `{ total, rate, median, slowest, points }`. `slowest` is the 99th percentile.
 * Each point has the last three for the time between two readings, and `x` from 0 to 1 across the window.
 */
export function traffic(handle) {
  const counts = readings.map(({ samples }) => bucketsOf(samples, handle));
  const whole = new Map();
  const points = readings.slice(1).map(({ time }, index) => {
    const added = difference(counts[index + 1], counts[index]);
    for (const [bound, calls] of added) addTo(whole, bound, calls);
    const rate = (added.get(Infinity) ?? 0) / (time - readings[index].time);
    return { x: 1 - (readings.at(-1).time - time) / WINDOW_S, rate, ...latencies(added) };
  });
  return { total: counts.at(-1)?.get(Infinity) ?? 0, rate: points.at(-1)?.rate, ...latencies(whole), points };
}

function parseLine(line) {
  const [, name, pairs = "", value] = line.match(SAMPLE) ?? [];
  const unescaped = (text) => text.replace(/\\(.)/g, (_, letter) => (letter === "n" ? "\n" : letter));
  const labels = Object.fromEntries([...pairs.matchAll(LABEL)].map(([, key, text]) => [key, unescaped(text)]));
  return name ? [{ name, labels, value: Number(value) }] : [];
}

const addTo = (buckets, bound, calls) => buckets.set(bound, (buckets.get(bound) ?? 0) + calls);

/** How many calls took at most each bound. */
function bucketsOf(samples, handle) {
  const buckets = new Map();
  for (const { name, labels, value } of samples) {
    if (name === "torchless_call_seconds_bucket" && (handle === undefined || labels.module === handle)) {
      addTo(buckets, labels.le === "+Inf" ? Infinity : Number(labels.le), value);
    }
  }
  return buckets;
}

/** Counts fall when a module is unloaded or the server restarts, and then say nothing of that interval. */
function difference(after, before) {
  const added = [...after].map(([bound, calls]) => [bound, calls - (before.get(bound) ?? 0)]);
  return new Map(added.some(([, calls]) => calls < 0) ? [] : added);
}

const latencies = (buckets) => ({ median: quantile(buckets, 0.5), slowest: quantile(buckets, 0.99) });

/** It interpolates within a bucket, as Prometheus does. */
function quantile(buckets, fraction) {
  const rank = fraction * buckets.get(Infinity);
  if (!rank) return undefined;
  let [low, below] = [0, 0];
  for (const [high, calls] of [...buckets].sort(([a], [b]) => a - b)) {
    if (calls >= rank) return high === Infinity ? low : low + ((high - low) * (rank - below)) / (calls - below);
    [low, below] = [high, calls];
  }
}
