//! Lua scripts, put together from the files that lie beside each family of operations.
//!
//! A script runs by itself, and also as a function inside the scripts that run other commands.
//! None starts with `#!lua`: out of memory, Redis refuses such scripts even if they only delete.

use std::{fmt, ptr, sync::OnceLock};

use super::ITEM_OVERHEAD;

/// Defines `now_ms()`.
pub const CLOCK: &str = include_str!("clock.lua");

/// Defines `unnest`, `size` and `is_oversize`.
pub const NESTED: &str = include_str!("nested.lua");

/// Defines `digits()`, for every computed number that goes to a command.
pub const DIGITS: &str = include_str!("digits.lua");

/// Runs a plain command once for a request id. See [`Script::once`] for a script.
pub static ONCE: Script = Script::once_per_id();

pub struct Script {
    name: &'static str,
    files: &'static [&'static str],
    constants: &'static [(&'static str, usize)],
    /// Whether it runs nested commands, and the scripts that may be among them.
    nests: bool,
    callees: Vec<&'static Script>,
    mergeable: bool,
    linked: OnceLock<Linked>,
    once: OnceLock<Box<Script>>,
}

struct Linked {
    source: String,
    sha1: String,
}

impl Script {
    /// The files are joined in order, so each can use what those before it define.
    ///
    /// The name is part of the records of request ids, and so must never change.
    pub const fn new(name: &'static str, files: &'static [&'static str]) -> Self {
        Self {
            name,
            files,
            constants: &[],
            nests: false,
            callees: Vec::new(),
            mergeable: false,
            linked: OnceLock::new(),
            once: OnceLock::new(),
        }
    }

    /// Gives the Lua these numbers under these names, so that they are written once.
    pub const fn constants(mut self, constants: &'static [(&'static str, usize)]) -> Self {
        self.constants = constants;
        self
    }

    /// For a script that measures its reply: it counts as [`super::Reply::size`] does.
    pub const fn measuring(self) -> Self {
        self.constants(&[("ITEM_OVERHEAD", ITEM_OVERHEAD)])
    }

    /// It takes the keys and own arguments of several calls at once. It answers them in one flat
    /// list of equal parts, and a single call by its part alone.
    pub const fn mergeable(mut self) -> Self {
        self.mergeable = true;
        self
    }

    /// It runs nested commands, which may be these scripts.
    pub fn calling(mut self, callees: impl IntoIterator<Item = &'static Script>) -> Self {
        (self.nests, self.callees) = (true, callees.into_iter().collect());
        self
    }

    const fn once_per_id() -> Self {
        let mut script = Self::new("once", &[include_str!("once.lua")]).mergeable();
        script.nests = true;
        script
    }

    /// The script that runs this one once for a request id.
    pub fn once(&'static self) -> &'static Script {
        self.once
            .get_or_init(|| Box::new(Self::once_per_id().calling([self])))
    }

    pub fn is_once(&self) -> bool {
        self.name == ONCE.name
    }

    pub fn can_call(&self, script: &Script) -> bool {
        let is_callee = |script: &Script| self.callees.iter().any(|it| it.name == script.name);
        is_callee(script) && script.callees.iter().all(|inner| is_callee(inner))
    }

    pub fn is_mergeable(&self) -> bool {
        self.mergeable
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    pub fn source(&self) -> &str {
        &self.linked().source
    }

    pub fn sha1(&self) -> &str {
        &self.linked().sha1
    }

    fn linked(&self) -> &Linked {
        self.linked.get_or_init(|| {
            let mut source = String::new();
            if self.nests {
                source += include_str!("dispatch.lua");
                for callee in &self.callees {
                    let (name, body) = (callee.name, callee.body());
                    source += &format!("function scripts.{name}(KEYS, ARGV)\n{body}end\n");
                }
            }
            source += &self.body();
            let sha1 = sha1_smol::Sha1::from(&source).hexdigest();
            Linked { source, sha1 }
        })
    }

    fn body(&self) -> String {
        let constants = self.constants.iter();
        let constants = constants.map(|(name, value)| format!("local {name} = {value}\n"));
        constants.chain([self.files.concat()]).collect()
    }
}

impl PartialEq for Script {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self, other)
    }
}

impl fmt::Debug for Script {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name)
    }
}
