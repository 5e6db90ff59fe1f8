"""The token sequences that show attack syntax in a line of decoded text.

A rule is a sequence of elements, and an element is a set of tokens separated by `|`. `[element]?`, `[element]*` and
`[element]+` are optional or repeated, except that the first and last elements are mandatory. `~element` is every other
token. Upper-case names are the sets in TOKEN_SETS and the lexer's special tokens. Case and white space are ignored.
"""

from enum import IntEnum


class RuleGroup(IntEnum):
    SQL = 0
    SCRIPT = 1
    TRAVERSAL = 2
    SHELL = 3
    CODE = 4
    SCANNER = 5
    FILE_PART = 6
    BOT_COMMAND = 7
    PASSWORD_PROMPT = 8
    LOGIN_PROMPT = 9
    LOGIN_FAILURE = 10
    SHELL_PROMPT = 11


CONVINCING_WEIGHT = 3

TOKEN_SETS = {
    "QUOTE": "'|\"",
    "SLASH": "/|\\",
    "BOOLEAN": "or|and|xor|having|rlike",
    "COMPARE": "=|<|>|like|!",
    "VALUE_END": 'END|&|"|#|http',
    "SQL_FUNCTION": "ascii|substr|substring|mid|ord|char|chr|concat|concat_ws|group_concat|length|cast|convert|version"
    "|database|user|current_user|db_name|if|iif|elt|make_set|hex|unicode|left|count|isnull|ifnull|row|exp|lower",
    "EVENT": "onerror|onload|onclick|onmouseover|onmouseenter|onmousemove|onmouseout|onfocus|onfocusin|onblur|ontoggle"
    "|onstart|onbegin|oninput|onchange|onkeydown|onkeyup|onpageshow|onanimationstart|onpointerover|onpointerenter"
    "|onscroll|onresize|onsubmit|onwheel|ondblclick|onmousedown|onhashchange|ontransitionend|onanimationend",
    "DIALOG": "alert|prompt|confirm",
    "SEPARATOR": ";|PIPE|`|NEWLINE|AND_AND|SUBSHELL",
    "BIN_PATH": "/|usr|bin|sbin",
    "DOWNLOADER": "wget|curl|tftp|ftpget|nc|ncat|netcat|telnet|socat",
    "INTERPRETER": "sh|bash|ash|zsh|python|python3|perl|php|ruby|powershell",
    "FILE_COMMAND": "cat|ls|rm|cp|mv|cd|head|tail|touch|mkdir|mkfifo|find|grep|uname|ps|kill|killall|base64|netstat",
    "PHP_EXECUTE": "system|passthru|shell_exec|exec|popen|proc_open|eval|assert",
}

# Each rule counts once in a request. Rules below CONVINCING_WEIGHT match benign text too, and together add at most 2.
RULES: dict[tuple[RuleGroup, int], str] = {
    (RuleGroup.SQL, 3): r"""
        union [all|distinct]? [(]* select NUMBER|null|*|@|'|(
        union [all|distinct]? [(]* select [WORD|.|,]+ from|CALL
        '|)|NUMBER union [all|distinct]? [(]* select
        QUOTE|)|NUMBER BOOLEAN|where|AND_AND [not|(|-]* NUMBER [COMPARE]+ [(|-]* NUMBER|select|SQL_FUNCTION
        QUOTE [)]* BOOLEAN|PIPE|AND_AND [PIPE|not|(]* QUOTE [WORD|NUMBER|%]? QUOTE [)]? =|like [(]? QUOTE
        ' [)]* or [WORD|NUMBER]? [COMPARE]+ [WORD|NUMBER|'|%]+ [;]? COMMENT|#
        ' [)]* or|and true|false|NUMBER [;]? COMMENT|#
        WORD|NUMBER ' [)|;]* COMMENT [-]? END|&|"|http
        admin|root|administrator ' [)]* #
        BOOLEAN|select|PIPE|,|then|' [(]* sleep CALL NUMBER
        pg_sleep|extractvalue|updatexml|load_file|randomblob|gtid_subset|receive_message|get_host_address CALL
        benchmark CALL NUMBER , WORD|NUMBER
        waitfor delay|time '
        exec|execute|. xp_cmdshell|sp_executesql|xp_dirtree|sp_configure
        from|join information_schema|sqlite_master|sysobjects|syscolumns|pg_catalog|pg_shadow|all_tables|sysibm
        select|,|(|= @ @ version|datadir|hostname|servername
        into outfile|dumpfile QUOTE
        ' [)]* order|group by NUMBER
        =|) [-|NUMBER]* order by NUMBER [,|NUMBER]* COMMENT|#|END|&|http
        '|)|NUMBER ; drop|truncate table|database
        '|NUMBER ; insert into WORD [(|)|,|.|WORD]* values (
        '|NUMBER ; update WORD set WORD =
        '|NUMBER ; delete from WORD where|COMMENT|#
        ' [)]* ; insert|delete|update|exec|declare|shutdown|create|alter [~&]* COMMENT|#
        BOOLEAN|PIPE [not|exists]? [(]+ select NUMBER|*|QUOTE|(|case|null|SQL_FUNCTION
        BOOLEAN [(]* select [WORD|,]+ from [~&]* COMMENT|#
        BOOLEAN [(]* SQL_FUNCTION CALL [(]* select|@|SQL_FUNCTION (|@|WORD|NUMBER
        '|NUMBER BOOLEAN SQL_FUNCTION CALL [WORD|NUMBER|,]+ ) [COMPARE]+ [NUMBER|WORD|']+ COMMENT|#
        case when [(]* NUMBER = NUMBER
        char|chr CALL NUMBER ) [PIPE|,]* char|chr CALL NUMBER
    """,
    (RuleGroup.SQL, 1): r"""
        select *|NUMBER from|,
        ' [)]* or|and WORD COMPARE
        ' [)|;]* COMMENT
    """,
    (RuleGroup.SCRIPT, 3): r"""
        TAG script src|/
        TAG script [type|language|=|QUOTE|text|/|javascript]* > [~<]* CALL|`|=
        TAG WORD [~>]* EVENT = [QUOTE|(]* WORD CALL|.|`|[|=
        QUOTE [/|autofocus]* EVENT = [QUOTE]? WORD CALL|.|`
        javascript|vbscript : [/]* DIALOG|eval|document|window|fetch|msgbox|top CALL|.|`|[
        ;|QUOTE|-|>|=|:|(|*|{ DIALOG CALL NUMBER|QUOTE|document|/|string|window|origin
        ;|QUOTE|>|=|:|( DIALOG ` NUMBER|WORD `
        QUOTE|(|=|,|;|{ document . cookie
        string . fromcharcode CALL NUMBER
        src|href|data = [QUOTE]? data : text / html
        TAG iframe [~>]* srcdoc =
        QUOTE [/]? > TAG script|iframe|marquee >|src
    """,
    (RuleGroup.SCRIPT, 1): r"""
        TAG script|iframe|embed|object|svg
        javascript :
    """,
    (RuleGroup.TRAVERSAL, 3): r"""
        . [.]+ [;]? [SLASH]+ . [.]+ [;]? [SLASH]+ . [.]+ [;]? SLASH
        REQUEST [~?]* SLASH . . [;]? [SLASH]+ . . [;]? SLASH
        . . [SLASH]+ . . [SLASH]+ [WORD|-|SLASH]* . conf|cfg|ini|env|db|ssh|htpasswd|yml|key|log|properties
        =|.|:|QUOTE|ROOT [SLASH]* etc [SLASH|.]+ passwd|shadow
        REQUEST WORD [SLASH]+ etc SLASH passwd|shadow
        . . [SLASH]+ etc|proc|windows|winnt|root SLASH
        SLASH|= win|boot . ini
        =|: [SLASH]+ proc SLASH self SLASH environ|cmdline
        = php|expect|phar : / / WORD
        ! entity [%]? WORD system QUOTE file|php|expect
    """,
    (RuleGroup.TRAVERSAL, 1): r"""
        . . SLASH
        . . [SLASH]+ . . SLASH
    """,
    (RuleGroup.SHELL, 3): r"""
        SEPARATOR [BIN_PATH|busybox]* DOWNLOADER OPTION|$
        SEPARATOR [BIN_PATH|busybox]* DOWNLOADER [QUOTE]? http|https|ftp : /
        SEPARATOR [BIN_PATH|busybox]* DOWNLOADER NUMBER . NUMBER . NUMBER . NUMBER
        SEPARATOR [BIN_PATH]* wget|curl WORD [.|WORD]+ / WORD
        ;|PIPE|`|AND_AND|SUBSHELL [BIN_PATH|busybox]* FILE_COMMAND|INTERPRETER OPTION|ROOT
        SEPARATOR|& [BIN_PATH]* cat|type|more [SLASH|.]+ etc|proc
        SEPARATOR [BIN_PATH|busybox]* chmod NUMBER|x|a|u|OPTION
        SEPARATOR / [usr|/]* bin|sbin / INTERPRETER|busybox|id|ls|cat
        SEPARATOR|& [BIN_PATH]* ping OPTION c|n|i
        ;|`|AND_AND|SUBSHELL|NEWLINE whoami|ifconfig|ipconfig|telnetd|utelnetd ;|`|)|OPTION|VALUE_END
        NUMBER|=|' [PIPE|&]+ whoami|ifconfig|ipconfig|telnetd|systeminfo OPTION|VALUE_END
        .|= [NUMBER|']? [;|PIPE|AND_AND|NEWLINE]+ id|ls|pwd|dir|reboot [;]? VALUE_END
        WORD|NUMBER [']? AND_AND id|ls|pwd|dir|reboot VALUE_END
        =|NUMBER|;|>|" ` id|ls|pwd|reboot|uname ` VALUE_END|<
        SUBSHELL id|ls|pwd|reboot|uname|echo|expr|nslookup|busybox|hostname )|NUMBER|WORD|QUOTE
        =|NUMBER|' [SEPARATOR]+ sleep NUMBER SEPARATOR|)|VALUE_END
        ;|PIPE|`|AND_AND echo [WORD|NUMBER|QUOTE|OPTION]* SUBSHELL|>|PIPE
        cmd|command|exec|shell =|? [BIN_PATH]* DOWNLOADER|FILE_COMMAND|INTERPRETER OPTION|ROOT
        cmd|command|exec|shell =|? wget|curl http|https :
        cmd|exec = whoami|id VALUE_END
        $ [{]? ifs
        / dev / tcp|udp / NUMBER|WORD
        :|= ( ) { [:|WORD]? ; }
        $ { jndi|lower|upper :
        $ { [WORD]? $ { env|:|sys|date :
        %|$ { ( #
        getruntime CALL ) . exec
        cmd . exe [?]? / c
        =|;|.|{|@|QUOTE|( PHP_EXECUTE CALL QUOTE id|ls|whoami|uname|echo|DOWNLOADER|FILE_COMMAND
        OPTION d allow_url_include|auto_prepend_file
        function = call_user_func_array
    """,
    (RuleGroup.SHELL, 1): r"""
        PIPE sh|bash END|;
        bin / sh|bash|busybox
    """,
    (RuleGroup.CODE, 3): r"""
        < ? php
        < ? [=|@]* PHP_EXECUTE|phpinfo CALL
        < ? = [`]? $ _get|_post|_request
        PHP_EXECUTE CALL [@|$]* _get|_post|_request|_cookie|_server|base64_decode|gzinflate|str_rot13
        < % @ page|webhandler WORD
        < % [=]? eval|execute|executeglobal [(]? request
        request . getparameter CALL
        runtime . getruntime CALL
        createobject CALL " wscript . shell
        TAG script [~>]* runat = [QUOTE]? server
        TAG jsp : scriptlet|root|directive
    """,
    (RuleGroup.CODE, 1): r"""
        filename = [~;]+ . php|phtml|jsp|jspx|asp|aspx|ashx QUOTE|.
    """,
    (RuleGroup.SCANNER, 1): r"""
        nikto|sqlmap|nmap|nessus|openvas|nuclei|wpscan|gobuster|dirbuster|wfuzz|feroxbuster|acunetix|netsparker|w3af
        arachni|skipfish|whatweb|zgrab|masscan|commix|wapiti|havij|zmeu|ffuf
        fuzz faster u fool
    """,
    (RuleGroup.FILE_PART, 1): "; filename =|*",
    (RuleGroup.BOT_COMMAND, 1): r"""
        START|NEWLINE enable END|NEWLINE
        START|NEWLINE system END|NEWLINE
        START|NEWLINE shell END|NEWLINE
        START|NEWLINE linuxshell END|NEWLINE
        START|NEWLINE sh END|NEWLINE
        cat / proc / mounts|cpuinfo
        cd / tmp|var|dev|mnt [~;]* PIPE PIPE
        chmod NUMBER|x
        wget|curl [OPTION|WORD]* http|https :
        tftp|ftpget OPTION|NUMBER
    """,
    (RuleGroup.BOT_COMMAND, 2): r"""
        bin / busybox UNKNOWN_WORD END|NEWLINE|;
        busybox wget|tftp|echo|chmod|cp|cat|rm
        echo OPTION e|ne|en [QUOTE]? \
        chmod NUMBER|x [~;]+ ; . /
        cat / bin / echo|busybox|sh
        wget|curl|tftp [~;]+ PIPE sh
    """,
    (RuleGroup.PASSWORD_PROMPT, 1): "password : END",
    (RuleGroup.LOGIN_PROMPT, 1): "login|username : END",
    (RuleGroup.LOGIN_FAILURE, 1): r"""
        login|authentication|password [is]? incorrect|failed|failure|invalid
        bad|invalid|wrong|incorrect password|passwords|login|username
        access denied
    """,
    (RuleGroup.SHELL_PROMPT, 1): "#|$|> END",
}
