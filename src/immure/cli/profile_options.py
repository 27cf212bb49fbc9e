"""The options of the commands that set up a project or a shell."""

import argparse

from immure.cli.options import Parser, json_option, switch


def profiles_options(parser: Parser) -> None:
    parser.add_argument("name", metavar="PROFILE", nargs="?", help="print this one's TOML")
    json_option(parser)


def trust_options(parser: Parser) -> None:
    parser.add_argument("path", metavar="PATH", nargs="?", help="an immure.toml or its folder; by default this project")
    mode = parser.add_mutually_exclusive_group()
    switch(mode, "--yes", "do not ask")
    switch(mode, "--withdraw", "stop trusting it")
    switch(mode, "--list", "list the trusted files, and whether each has changed")
    json_option(parser)


def completion_options(parser: Parser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"), nargs="?", help="the shell to print a script for")
    parser.add_argument("--names", choices=("tasks", "questions", "profiles", "agents"), help=argparse.SUPPRESS)
