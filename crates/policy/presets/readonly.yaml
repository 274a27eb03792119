# For an agent that only looks: it may read any file and git's history, and change nothing. Use it as a template's
# policy, or in `restrict` to narrow a session or a sub-agent.
apiVersion: thimble.dev/v1alpha1
kind: CommandPolicy
metadata:
  name: readonly
spec:
  default: deny
  shell: analyze
  rules:
    - name: shell
      verdict: allow
      match:
        [cd ..., pushd ..., popd ..., dirs ..., pwd ..., echo ..., printf ..., true ..., false ..., ": ...", "[ ...",
         "[[ ...", test ..., read ..., mapfile ..., readarray ..., getopts ..., set ..., shopt ..., shift ..., let ...,
         exit ..., return ..., break ..., continue ..., wait ..., jobs ..., type ..., which ..., sleep ..., seq ...,
         expr ..., basename ..., dirname ..., realpath ..., readlink ..., command -v ..., command -V ...]
      examples:
        match: ["cd src"]

    - name: read
      verdict: allow
      match:
        [cat ..., head ..., tail ..., wc ..., ls ..., stat ..., du ..., df ..., diff ..., cmp ..., comm ..., cut ...,
         tr ..., paste ..., join ..., nl ..., tac ..., rev ..., fold ..., fmt ..., column ..., expand ..., od ...,
         hexdump ..., strings ..., base64 ..., md5sum ..., sha1sum ..., sha256sum ..., sha512sum ..., cksum ...,
         grep ..., egrep ..., fgrep ..., jq ..., uniq ..., xxd ..., zcat ...]
      examples:
        match: ["grep -rn TODO src"]

    - name: system-info
      verdict: allow
      match:
        [uname ..., id ..., whoami ..., groups ..., nproc ..., free ..., uptime ..., ps ..., pgrep ..., printenv ...,
         locale ..., whereis ..., lscpu ..., getconf ..., env, hostname, date, date +*, date -u, date -u +*, date -I*,
         date --iso-8601*]
      examples:
        match: ["uname -a"]
        noMatch: ["hostname other"]

    # What `find -exec` runs is judged too.
    - name: search
      verdict: allow
      match: [find ..., rg ...]
      exceptFlags: ["-delete", "-fprint", "-fprint0", "-fprintf", "-fls", "--pre", "--hostname-bin"]
      examples:
        match: ["find . -name '*.py'"]
        noMatch: ["find . -delete"]

    - name: sort
      verdict: allow
      match: [sort ...]
      exceptFlags: ["-o", "--output", "--compress-program"]
      examples:
        match: ["sort -u a.txt"]
        noMatch: ["sort -uo a.txt a.txt"]

    - name: tree
      verdict: allow
      match: [tree ...]
      exceptFlags: ["-o", "-R"]
      examples:
        match: ["tree -L 2"]
        noMatch: ["tree -R -L 1 -H ."]

    - name: file-type
      verdict: allow
      match: [file ...]
      exceptFlags: ["-C", "--compile"]
      examples:
        match: ["file a.bin"]
        noMatch: ["file -C -m magic"]

    - name: filter
      verdict: allow
      match: [sed ..., awk ...]
      exceptFlags: ["-i", "--in-place", "-f", "--file"]
      examples:
        match: ["sed -n 1,5p a.txt"]
        noMatch: ["sed -i d a.txt", "sed 'w b.txt' a.txt"]

    - name: git
      verdict: allow
      match:
        [git status ..., git diff ..., git log ..., git show ..., git blame ..., git grep ..., git shortlog ...,
         git describe ..., git ls-files ..., git ls-tree ..., git cat-file ..., git rev-parse ..., git rev-list ...,
         git merge-base ..., git name-rev ..., git show-ref ..., git for-each-ref ..., git check-ignore ...,
         git diff-tree ..., git diff-index ..., git range-diff ..., git count-objects ..., git stash list ...,
         git stash show ..., git worktree list ..., git submodule status ..., git remote get-url ...,
         git config --get ..., git config --get-all ..., git config --get-regexp ..., git config --list ...,
         git config -l ..., git reflog show ..., git branch --list ..., git tag --list ..., git tag -l ...,
         git --version, git version, git remote, git remote -v, git config user.name, git config user.email,
         git branch, git branch -a, git branch -r, git branch -v, git branch -vv, git branch -av,
         git branch --show-current, git branch --contains *, git tag, git reflog]
      leadingOptions: ["--no-pager", "-P", "--no-optional-locks", "-C *"]
      exceptFlags:
        ["--output", "--ext-diff", "--textconv", "--filters", "-O", "--open-files-in-pager", "--no-list", "--no-get",
         "--no-get-all", "--no-get-regexp"]
      examples:
        match: ["git log --oneline -5"]
        noMatch: ["git branch -D main", "git diff --output=a.txt"]

  files:
    - {name: read, verdict: allow, operations: [read], paths: ["/**"]}

  examples:
    allow:
      - find . -name '*.py' | xargs wc -l | sort -n | tail
    deny:
      - git show HEAD > notes.txt
      - python -m pytest
