//! From flags, variables and the settings file, in that order of precedence, to a [`Config`].

use std::{ffi::OsString, path::PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use clap::{
    Arg, CommandFactory, FromArgMatches, Parser, Subcommand,
    builder::BoolishValueParser,
    error::{ContextKind, ContextValue},
};

use crate::config::{Config, File, Settings};

const AFTER_HELP: &str = "\
Examples:
  tallybox                                   Serve on 127.0.0.1:50051, with a private Redis
  tallybox --redis-url redis://cache:6379    Serve in front of that Redis, or of its cluster
  tallybox --config tallybox.toml check      Find mistakes before a deployment does

A flag outranks its variable, which outranks the same name in the settings file: --default-ttl,
TALLYBOX_DEFAULT_TTL, default_ttl. Times look like 250ms, 30s or 1h, and sizes like 8KiB or 4MiB.
Tracing is set up by OpenTelemetry's standard variables, such as OTEL_EXPORTER_OTLP_ENDPOINT.";

/// A gRPC cache-and-counter service in front of Redis or Valkey.
#[derive(Parser)]
#[command(name = "tallybox", version, after_help = AFTER_HELP, max_term_width = 100)]
struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Subcommand)]
pub enum Action {
    /// Ask the server that these settings describe for its health; exit 0 only if it is SERVING
    Health {
        /// Empty for readiness, or "liveness"
        #[arg(
            long,
            value_name = "NAME",
            default_value = "",
            hide_default_value = true
        )]
        service: String,
    },
    /// Validate the settings and every file that they name, without serving
    Check,
    /// Make a backend the active one of its group, on every replica that has these settings
    Switch {
        /// Its name in the settings file
        backend: String,
    },
}

/// The command line's definition, with a variable for each flag.
pub fn command() -> clap::Command {
    Arguments::command().mut_args(|arg| {
        let variable = format!("TALLYBOX_{}", arg.get_id().as_str().to_uppercase());
        let arg = if arg.get_action().takes_values() {
            arg
        } else {
            arg.value_parser(BoolishValueParser::new())
        };
        // A variable's value may be a secret, so help never shows one.
        arg.env(variable).hide_env_values(true).global(true)
    })
}

pub struct Invocation {
    pub action: Option<Action>,
    pub settings: Settings,
    file: File,
}

impl Invocation {
    /// Exits the process for `--help`, `--version` and a mistake in the flags.
    pub fn parse(words: Vec<OsString>) -> Result<Self> {
        let mut matches = command()
            .try_get_matches_from(&words)
            .unwrap_or_else(|error| without_urls(error).exit());
        let mut file = File::default();
        if let Some(path) = matches.get_one::<PathBuf>("config").cloned() {
            file = File::read(&path)?;
            let with_file = file
                .scalars
                .iter()
                .try_fold(command(), |command, (name, value)| {
                    with_default(command, name, value)
                });
            matches = with_file
                .with_context(|| format!("cannot load {}", path.display()))?
                .get_matches_from(&words);
        }
        let Arguments { action, settings } = Arguments::from_arg_matches(&matches)?;
        Ok(Self {
            action,
            settings,
            file,
        })
    }

    pub fn into_config(self) -> Result<Config> {
        Config::new(self.settings, self.file)
    }
}

/// clap quotes a word that is out of place, and a URL may hold a password.
fn without_urls(mut error: clap::Error) -> clap::Error {
    use ContextKind::{InvalidArg, InvalidSubcommand, InvalidValue};
    for kind in [InvalidArg, InvalidSubcommand, InvalidValue] {
        if let Some(ContextValue::String(word)) = error.get(kind)
            && let Some((scheme, _)) = word.split_once("://")
        {
            error.insert(kind, ContextValue::String(format!("{scheme}://...")));
        }
    }
    error
}

/// A value from the file becomes the flag's default, which is just the precedence wanted.
fn with_default(command: clap::Command, name: &str, value: &str) -> Result<clap::Command> {
    let Some(setting) = command
        .get_arguments()
        .find(|arg| arg.get_id() == name && name != "config")
    else {
        bail!("`{name}` is not a setting; `tallybox --help` lists them, with - for _");
    };
    // Checked now, so that the error names the file, and even if a flag overrides the value.
    let alone = Arg::new("value").value_parser(setting.get_value_parser().clone());
    if let Err(error) = clap::Command::new("")
        .arg(alone)
        .try_get_matches_from(["", "--", value])
    {
        let cause = std::error::Error::source(&error)
            .map_or_else(|| error.kind().to_string(), ToString::to_string);
        return Err(anyhow!("`{name}` cannot be {value:?}: {cause}"));
    }
    Ok(command.mut_arg(name, |arg| arg.default_value(value.to_owned())))
}
