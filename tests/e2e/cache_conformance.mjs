// Runs http-cache-tests for cache_conformance.rs. The suite's own server listens on every
// interface, so this one mounts its handlers on loopback.
//
// Usage: node cache_conformance.mjs SUITE_FOLDER
// Prints the origin's port, reads the edge's URL and its CA file from one line, and prints JSON.

import { once } from "node:events";
import { readFileSync } from "node:fs";
import http from "node:http";
import https from "node:https";
import { createRequire } from "node:module";
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

const suite = pathToFileURL(`${process.argv[2]}/`);
const load = (path) => import(new URL(path, suite));

const handlers = {};
for (const name of ["config", "state", "test"]) {
  handlers[name] = (await load(`server/handle-${name}.mjs`)).default;
}
const origin = http.createServer((request, response) => {
  const [, name, ...segments] = request.url.split("?")[0].split("/");
  handlers[name](segments, request, response);
});
await once(origin.listen(0, "127.0.0.1"), "listening");
console.log(origin.address().port);

const [line] = await once(createInterface({ input: process.stdin }), "line");
const [edge, caFile] = JSON.parse(line);
const agent = new https.Agent({ ca: readFileSync(caFile), family: 4 });
const fetch = createRequire(suite)("node-fetch");
const groups = (await load("tests/index.mjs")).default;
const { runTests, getResults } = await load("client/runner.mjs");
await runTests(groups, (url, init) => fetch(url, { ...init, agent, timeout: 60000 }), false, edge);

const results = getResults();
const tests = groups.flatMap((group) => group.tests).filter((test) => test.id in results);
const failure = (test) => {
  const unmet = tests.find((other) => test.depends_on?.includes(other.id) && failure(other));
  if (unmet) return `depends on ${unmet.id}`;
  return results[test.id] === true ? null : results[test.id][1];
};
const report = tests.map((test) => [test.kind ?? "required", test.id, failure(test)]);
process.stdout.write(`${JSON.stringify(report)}\n`, () => process.exit(0));
