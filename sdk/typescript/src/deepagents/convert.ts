// Converts Thimble's results and errors to the shapes that Deep Agents expects.

import { extname } from "node:path/posix";

import { timestampDate } from "@bufbuild/protobuf/wkt";
import type { ExecuteResponse, FileInfo, FileOperationError, ReadResult } from "deepagents";

import { ApprovalRequiredError, PermissionDeniedError, type ThimbleError } from "../errors.js";
import * as v1 from "../gen/thimble/v1/files_pb.js";
import type { Result } from "../process.js";
import { text } from "../thread.js";

const EXIT_TIMED_OUT = 124;
const EXIT_FAILED = 125;
const EXIT_DENIED = 126;

/** Deep Agents treats files with these extensions as binary: it reads them whole, and writes them as base64. */
const BINARY_TYPES = new Map(
  Object.entries({
    png: "image/png",
    jpg: "image/jpeg",
    jpeg: "image/jpeg",
    gif: "image/gif",
    webp: "image/webp",
    heic: "image/heic",
    heif: "image/heif",
    mp3: "audio/mpeg",
    wav: "audio/wav",
    aiff: "audio/aiff",
    aac: "audio/aac",
    ogg: "audio/ogg",
    flac: "audio/flac",
    mp4: "video/mp4",
    webm: "video/webm",
    mpeg: "video/mpeg",
    mpg: "video/mpeg",
    mov: "video/quicktime",
    avi: "video/x-msvideo",
    flv: "video/x-flv",
    wmv: "video/x-ms-wmv",
    "3gpp": "video/3gpp",
    pdf: "application/pdf",
    ppt: "application/vnd.ms-powerpoint",
    pptx: "application/vnd.openxmlformats-officedocument.presentationml.presentation",
  }),
);

export const binaryType = (path: string) => BINARY_TYPES.get(extname(path).slice(1).toLowerCase());

export const modifiedAt = (info?: v1.FileInfo) =>
  info?.modifiedAt ? timestampDate(info.modifiedAt).toISOString() : "";

export function fileInfo(info: v1.FileInfo, directorySuffix = ""): FileInfo {
  const isDirectory = [info.kind, info.targetKind].includes(v1.FileKind.DIRECTORY);
  const path = info.path + (isDirectory ? directorySuffix : "");
  return { path, is_dir: isDirectory, size: Number(info.size), modified_at: modifiedAt(info) };
}

export const isPartial = (found: v1.GlobResponse | v1.GrepResponse) => found.truncated || found.unreadable.length > 0;

/** The result of reading lines of a text file, after skipping `lineOffset` of them. */
export function textPage(path: string, lineOffset: number, part: v1.ReadResponse): ReadResult {
  if (part.binary) return { error: `${path} is a binary file. Use a command to look into it.` };
  const content = text(part.content);
  if (!content && part.size) return { error: `The offset ${lineOffset} is past the end of ${path}.` };
  if (!content) return { content, mimeType: "text/plain" };
  const totalLines = part.totalLines === undefined ? undefined : Number(part.totalLines);
  const lineCount = content.replace(/\n$/, "").split("\n").length;
  const endLine = lineOffset + lineCount;
  const nextOffset = part.nextOffset < part.size ? endLine : undefined;
  return { content, mimeType: "text/plain", totalLines, startLine: lineOffset + 1, endLine, nextOffset };
}

/** What a model should be told about a command besides its output. */
function remarksOn(result: Result): string[] {
  const remarks = [];
  if (result.timedOut) remarks.push("the command timed out");
  if (result.cancelled) remarks.push("the command was cancelled");
  if (result.outOfMemory) remarks.push("the command ran out of memory");
  if (result.outOfDisk) remarks.push("the command ran out of disk");
  if (result.editedCommand) remarks.push(`an approver ran this instead: ${result.editedCommand}`);
  for (const { host, reason } of result.blockedHosts) remarks.push(`${host} was blocked: ${reason}`);
  return [...remarks, ...result.notices.filter(Boolean)];
}

/** Joins the parts that are not empty, so that each starts on a new line. */
function joinOnNewLines(parts: string[]): string {
  let joined = "";
  for (const part of parts.filter(Boolean)) {
    if (joined && !joined.endsWith("\n")) joined += "\n";
    joined += part;
  }
  return joined;
}

export function executeResponse(result: Result): ExecuteResponse {
  const remarks = remarksOn(result).map((remark) => `[${remark}]`);
  return {
    output: joinOnNewLines([result.stdout, result.stderr, ...remarks]),
    exitCode: result.timedOut ? EXIT_TIMED_OUT : result.exitCode,
    truncated: result.stdoutTruncated || result.stderrTruncated,
  };
}

const isDenial = (error: ThimbleError) =>
  error instanceof PermissionDeniedError || error instanceof ApprovalRequiredError;

export function executeFailure(error: ThimbleError): ExecuteResponse {
  return { output: error.message, exitCode: isDenial(error) ? EXIT_DENIED : EXIT_FAILED, truncated: false };
}

/** The protocol has four codes. For any other cause, the message says more than a wrong code would. */
export function transferError(error: ThimbleError): FileOperationError {
  const codes: Record<string, FileOperationError> = {
    FILE_NOT_FOUND: "file_not_found",
    NOT_A_FILE: "is_directory",
    NOT_A_DIRECTORY: "invalid_path",
    INVALID_ARGUMENT: "invalid_path",
  };
  if (isDenial(error)) return "permission_denied";
  return codes[error.reason] ?? (error.message as FileOperationError);
}
