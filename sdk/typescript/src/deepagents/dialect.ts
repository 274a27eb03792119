// Thimble's results and errors as Deep Agents expects them.

import { extname } from "node:path/posix";

import { timestampDate } from "@bufbuild/protobuf/wkt";
import type { ExecuteResponse, FileInfo, FileOperationError } from "deepagents";

import { ApprovalRequiredError, PermissionDeniedError, type ThimbleError } from "../errors.js";
import * as v1 from "../gen/thimble/v1/files_pb.js";
import type { Result } from "../process.js";

const [TIMED_OUT, FAILED, DENIED] = [124, 125, 126];

/** Deep Agents takes these for binary by their names: it reads them whole, and writes them as base64. */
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

export function executed(result: Result): ExecuteResponse {
  const remarks = [
    result.timedOut && "the command timed out",
    result.cancelled && "the command was cancelled",
    result.outOfMemory && "the command ran out of memory",
    result.outOfDisk && "the command ran out of disk",
    result.editedCommand && `an approver ran this instead: ${result.editedCommand}`,
    ...result.blockedHosts.map(({ host, reason }) => `${host} was blocked: ${reason}`),
    ...result.notices,
  ].flatMap((remark) => (remark ? [`[${remark}]`] : []));
  const lines = (all: string, part: string) => (all && part && !all.endsWith("\n") ? `${all}\n${part}` : all + part);
  return {
    output: [result.stdout, result.stderr, ...remarks].reduce(lines),
    exitCode: result.timedOut ? TIMED_OUT : result.exitCode,
    truncated: result.stdoutTruncated || result.stderrTruncated,
  };
}

const isDenial = (error: ThimbleError) =>
  error instanceof PermissionDeniedError || error instanceof ApprovalRequiredError;

export function notExecuted(error: ThimbleError): ExecuteResponse {
  return { output: error.message, exitCode: isDenial(error) ? DENIED : FAILED, truncated: false };
}

/** The protocol has four codes. For any other cause, the message says more than a wrong code would. */
export function transferError(error: ThimbleError): FileOperationError {
  const codes: Record<string, FileOperationError> = {
    FILE_NOT_FOUND: "file_not_found",
    NOT_A_FILE: "is_directory",
    NOT_A_DIRECTORY: "invalid_path",
    INVALID_ARGUMENT: "invalid_path",
  };
  return isDenial(error) ? "permission_denied" : (codes[error.reason] ?? (error.message as FileOperationError));
}
