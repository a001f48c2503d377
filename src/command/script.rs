//! The Lua scripts of `src/lua/`.
//!
//! Each file runs by itself, and also as a function inside the scripts that run other commands.
//! None starts with `#!lua`: out of memory, Redis refuses such scripts even if they only delete.

use std::{fmt::Write, sync::LazyLock};

macro_rules! scripts {
    ($($variant:ident: $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Script {
            $($variant,)*
        }

        const FILES: &[(Script, &str, &str)] =
            &[$((Script::$variant, $name, include_str!(concat!("../lua/", $name, ".lua"))),)*];
    };
}

scripts! {
    Fill: "fill",
    GetOrLease: "get_or_lease",
    HDelIf: "hdel_if",
    HGet: "hget",
    HGetAll: "hgetall",
    IfValue: "if_value",
    Inspect: "inspect",
    Once: "once",
    Persist: "persist",
    RateLimit: "rate_limit",
    ReadValue: "read_value",
    ReleaseLease: "release_lease",
    Transaction: "transaction",
    Window: "window",
    WriteItems: "write_items",
    ZRange: "zrange",
    ZRank: "zrank",
}

struct Linked {
    source: String,
    sha1: String,
}

static LINKED: LazyLock<Vec<Linked>> =
    LazyLock::new(|| FILES.iter().map(|(script, ..)| script.link()).collect());

impl Script {
    pub fn name(self) -> &'static str {
        FILES[self as usize].1
    }

    pub fn source(self) -> &'static str {
        &LINKED[self as usize].source
    }

    pub fn sha1(self) -> &'static str {
        &LINKED[self as usize].sha1
    }

    /// Whether it takes the keys of several calls at once, and answers each in turn.
    pub fn is_mergeable(self) -> bool {
        matches!(self, Self::Once | Self::RateLimit | Self::Window)
    }

    fn body(self) -> &'static str {
        FILES[self as usize].2
    }

    /// The scripts that this one may be asked to run.
    fn callees(self) -> Vec<Script> {
        match self {
            Self::Once => vec![Self::RateLimit, Self::Window, Self::WriteItems],
            Self::Transaction => FILES
                .iter()
                .map(|file| file.0)
                .filter(|script| *script != self)
                .collect(),
            _ => Vec::new(),
        }
    }

    fn link(self) -> Linked {
        let mut source = String::new();
        let callees = self.callees();
        if !callees.is_empty() {
            source.push_str(include_str!("../lua/dispatch.lua"));
        }
        for callee in callees {
            _ = writeln!(
                source,
                "function scripts.{}(KEYS, ARGV)\n{}end",
                callee.name(),
                callee.body()
            );
        }
        source.push_str(self.body());
        Linked {
            sha1: sha1_smol::Sha1::from(&source).hexdigest(),
            source,
        }
    }
}
