// Type-checks the TypeScript on stdin against the built package, and then runs it.
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";

import ts from "typescript";

// Inside the package, where the name "thimble" and the frameworks resolve.
const folder = mkdtempSync(join(import.meta.dirname, "../build/snippet-"));
try {
  const source = join(folder, "snippet.ts");
  writeFileSync(source, readFileSync(0));
  const program = ts.createProgram([source], {
    target: ts.ScriptTarget.ES2023,
    module: ts.ModuleKind.NodeNext,
    types: ["node"],
    typeRoots: [join(import.meta.dirname, "../node_modules/@types")],
    strict: true,
    skipLibCheck: true,
  });
  const problems = ts.getPreEmitDiagnostics(program);
  if (problems.length) throw new Error(ts.formatDiagnostics(problems, ts.createCompilerHost({})));
  program.emit();
  await import(pathToFileURL(join(folder, "snippet.js")).href);
} finally {
  rmSync(folder, { recursive: true });
}
