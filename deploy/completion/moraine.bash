# Completion for bash. `moraine __complete` knows the commands, options and keys: see app/cli/completion.h.
_moraine() {
  # Bash has split the words at = and : too, so those with no space between them are joined again.
  local line=${COMP_LINE:0:COMP_POINT} part words=() answer
  for part in "${COMP_WORDS[@]:0:COMP_CWORD+1}"; do
    if [[ ${#words[@]} == 0 || $line == [[:space:]]* ]]; then words+=(""); fi
    line=${line#"${line%%[![:space:]]*}"}
    words[-1]+=${line:0:${#part}}
    line=${line:${#part}}
  done

  mapfile -t answer < <("${1/#\~\//$HOME/}" __complete "${words[@]:1}" 2>/dev/null)
  COMPREPLY=("${answer[@]:1}")
  COMPREPLY=("${COMPREPLY[@]%%$'\t'*}")
  # Bash replaces only what follows the last colon, as in ORG/REPO:QUANT.
  part=${words[-1]##*=}
  if [[ $part == *:* && $COMP_WORDBREAKS == *:* ]]; then COMPREPLY=("${COMPREPLY[@]#"${part%:*}:"}"); fi
  case ${answer[0]-} in
    files) compopt -o default ;;
    folders) compopt -o dirnames ;;
    keys) compopt -o nospace ;;
  esac
}
complete -F _moraine moraine
