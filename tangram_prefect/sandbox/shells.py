"""Persistent shells. No shell stays running: each command restores the last one's state from a
file and saves its own, so a timeout or an `exit` costs nothing but that command's changes."""

import shlex
from collections.abc import Mapping
from hashlib import sha256

_SAVE = r"""
__tangram_save() {
    {
        set +eux
        if [ -n "${BASH_VERSION-}" ]; then
            for __tangram_name in $(compgen -v); do
                case $__tangram_name in
                    BASH*|__tangram*|_|*UID|PPID|SHELLOPTS|SHLVL|*RANDOM|*SECONDS|EPOCH*) ;;
                    LINENO|FUNCNAME|GROUPS|DIRSTACK|PIPESTATUS|HISTCMD|COMP_WORDBREAKS) ;;
                    *) declare -p "$__tangram_name" ;;
                esac
            done
            declare -f
            alias
        else
            set
            export -p
        fi
        echo '__tangram_from=${OLDPWD-}; cd "$PWD"; OLDPWD=$__tangram_from'
    } > "$__tangram_state"
} 2> /dev/null
"""
_RESTORE = r"""
if [ -s "$__tangram_state" ]; then
    [ -z "${BASH_VERSION-}" ] || { shopt -s expand_aliases; unset $(compgen -e); }
    command . "$__tangram_state"
fi 2> /dev/null
"""


def in_shell(folder: str, name: str, script: str, cwd: str | None, env: Mapping[str, str]) -> str:
    """`cwd` and `env` win over what was saved, and are saved in turn."""
    state = f"{folder}/.tangram-shell-{sha256(ascii(name).encode()).hexdigest()[:32]}"
    exports = (f"export {key}={shlex.quote(value)}" for key, value in env.items() if _is_name(key))
    lines = [
        f"__tangram_state={shlex.quote(state)}",
        _RESTORE,
        # A plain sh saves our own variables too, and a fork keeps its shells elsewhere.
        f"__tangram_state={shlex.quote(state)}",
        _SAVE,
        *exports,
        f"cd -- {shlex.quote(cwd)} || exit 126" if cwd else "",
        "trap '{ __tangram_code=$?; } 2> /dev/null; __tangram_save; exit $__tangram_code' EXIT",
        f"eval {shlex.quote(script)}",
    ]
    return "\n".join(lines)


def _is_name(name: str) -> bool:
    return name.isascii() and name.isidentifier()
