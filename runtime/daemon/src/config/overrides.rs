//! The flags and variables, kept unparsed until there is a file's configuration to lay them over.

use clap::{
    Arg, ArgMatches, Args, Command, Error, FromArgMatches,
    error::{ContextKind, ContextValue},
};

use super::Config;

pub struct Overrides(ArgMatches);

impl Overrides {
    pub(super) fn apply(&self, config: &mut Config) -> Result<(), Error> {
        config.update_from_arg_matches(&self.0)
    }

    /// Over the defaults, with no file and no model.
    pub fn alone(&self) -> Result<Config, Error> {
        let mut config = Config::default();
        self.apply(&mut config).map(|()| config)
    }

    /// The values of `--model`, as they were typed.
    pub fn chosen_models(&self) -> Vec<&String> {
        self.0.get_many("chosen_models").into_iter().flatten().collect()
    }

    pub(super) fn sets(&self, key: &str) -> bool {
        self.0.contains_id(key)
    }
}

impl FromArgMatches for Overrides {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        Ok(Self(matches.clone()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        self.0 = matches.clone();
        Ok(())
    }
}

impl Args for Overrides {
    /// In the form for updates, no flag is required and none has a default.
    fn augment_args(command: Command) -> Command {
        let about = command.get_about().cloned().unwrap_or_default();
        // Deployment templates leave a variable empty to mean that it is not set.
        let is_empty = |name| std::env::var_os(name).is_some_and(|value| value.is_empty());
        let ignore_empty =
            |arg: Arg| if arg.get_env().map(ToOwned::to_owned).is_some_and(is_empty) { arg.env(None) } else { arg };
        Config::augment_args_for_update(command).about(about).mut_args(ignore_empty)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

/// clap blames a flag for a bad value even when that came from the flag's variable.
pub fn naming_the_variable(mut error: Error) -> Error {
    if let (Some(ContextValue::String(flag)), Some(ContextValue::String(value))) =
        (error.get(ContextKind::InvalidArg), error.get(ContextKind::InvalidValue))
    {
        let name = flag.split(' ').next().unwrap_or(flag).trim_start_matches('-');
        let variable = format!("BATCHD_{}", name.replace('-', "_").to_uppercase());
        if std::env::var(&variable).is_ok_and(|set| set == *value) {
            error.insert(ContextKind::InvalidArg, ContextValue::String(variable));
        }
    }
    error
}
