# The start of an interactive Bash that runs cells. Its input is the supervisor's socket, which takes the replies too.
# Each cell comes as one line: __immure_begin; source CELL; __immure_end. An interruption abandons the rest of the line.
PS1= PS2= __immure_running=
unset HISTFILE TMOUT MAILCHECK

__immure_begin() {
    __immure_running=1
    trap - INT
}

# After `set -e`, a failure would end the shell and lose its state. This returns from each function in turn, and then
# from the cell. It succeeds while there is something to return from.
__immure_must_return() {
    __immure_status=$?
    [[ $- == *e* && $BASHPID == "$$" ]] || return 1
    [[ ${#FUNCNAME[@]} == 1 ]] || return 0
    set +e
    return 1
}
set -E
trap 'if { __immure_must_return; } 2>/dev/null; then return $__immure_status; fi' ERR

__immure_end() {
    local status=$? error=
    set +e
    # Between cells, a late interruption would discard part of the next line.
    trap '' INT
    # A cell may have set these, by reading a start-up file or activating a virtual environment.
    PS0= PS1= PROMPT_COMMAND='{ __immure_end aborted; } 2>/dev/null'
    [[ $__immure_running ]] || return 0
    __immure_running=
    if [[ $status != 0 || $# != 0 ]]; then
        error='"error":{"name":"ExitStatus","message":"'$status'","traceback":"the cell ended with status '$status'"}'
    fi
    builtin printf '{%s}\n' "$error" >&0
}

__immure_running=1; __immure_end
