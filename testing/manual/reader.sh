# Follows a page of the manual as its reader would. Sourced after shell.sh.
docs=$PWD/docs

# script_of PAGE: its fenced blocks, in order, as a script. That runs `sh` and applies `diff`. A block
# whose first line is a comment with a file's name becomes that file.
script_of() {
  awk '
    /^```/ && !inside { inside = 1; kind = substr($0, 4); first = 1; ending = ""; next }
    /^```/ { if (ending != "") print ending; inside = 0; next }
    inside && first {
      first = 0
      if (kind == "diff") { print "patch -p0 --fuzz=0 <<\\BLOCK"; ending = "BLOCK" }
      else if ($0 ~ /^(#|\/\/) [A-Za-z_.\/]+$/) { print "cat >" $2 " <<\\BLOCK"; ending = "BLOCK" }
    }
    inside && (kind == "sh" || ending != "")
  ' "$1"
}

# follow PAGE: runs that here, and leaves all that it printed in $output. The suite has tests of
# its own, so a run of it that names no tests gets those in $some_tests, at $some_level if that is set.
follow() {
  mkdir -p bin
  cat >bin/plait <<END
#!/usr/bin/env bash
[[ \$1 != conform || \$* == *--filter* ]] || set -- "\$@" --ranks=3 ${some_level:+--level=$some_level} --filter='${some_tests:-World}'
exec "$plait" "\$@"
END
  chmod +x bin/plait
  script_of "$docs/$1" >followed.sh
  PATH=$PWD/bin:$PATH run 0 bash -eu -o pipefail followed.sh
}

# fragments KIND PAGE...: writes each block of that kind to PAGE.NUMBER, less the #include lines.
fragments() {
  awk -v kind="$1" '
    FNR == 1 { number = 0; page = FILENAME; sub(".*/", "", page) }
    /^```/ { inside = $0 == "```" kind; number += inside; next }
    inside && !/^#include/ { print >(page "." number) }
  ' "${@:2}"
}
