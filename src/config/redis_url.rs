//! Redis URLs. No error here quotes its input, which may hold a password.

use std::{fmt, str::FromStr};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use percent_encoding::percent_decode_str;
use redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo};

const SENTINEL_PORT: u16 = 26379;

#[derive(Clone)]
pub struct RedisUrl {
    /// The credentials and database of the data nodes, and the first address to try.
    pub info: ConnectionInfo,
    pub sentinels: Option<Sentinels>,
}

#[derive(Clone, Debug)]
pub struct Sentinels {
    pub addresses: Vec<ConnectionAddr>,
    pub primary_name: String,
}

impl RedisUrl {
    pub fn is_tls(&self) -> bool {
        matches!(self.info.addr(), ConnectionAddr::TcpTls { .. })
    }

    /// `[user:password@]host:port[,host:port]/name[/db]`
    fn parse_sentinel(scheme: &str, rest: &str) -> Result<Self> {
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (credentials, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (name, database) = path.split_once('/').unwrap_or((path, ""));
        ensure!(
            !name.is_empty(),
            "it names no primary, as in redis+sentinel://host:26379/mymaster"
        );

        let locate = |host: &str| {
            let has_port = host
                .rsplit_once(':')
                .is_some_and(|(_, port)| !port.ends_with(']'));
            let port = if has_port {
                String::new()
            } else {
                format!(":{SENTINEL_PORT}")
            };
            parse_plain(&format!("{scheme}://{credentials}@{host}{port}/{database}"))
        };
        let each: Vec<_> = hosts.split(',').map(locate).collect::<Result<_>>()?;
        let sentinels = Sentinels {
            addresses: each.iter().map(|info| info.addr().clone()).collect(),
            primary_name: percent_decode_str(name).decode_utf8()?.into(),
        };
        let info = each.into_iter().next().context("it names no Sentinel")?;
        Ok(Self {
            info,
            sentinels: Some(sentinels),
        })
    }
}

fn has_stray_credentials(after_scheme: &str) -> bool {
    after_scheme
        .split_once(['/', '?', '#'])
        .is_some_and(|(_, after_host)| after_host.contains('@'))
}

fn parse_plain(url: &str) -> Result<ConnectionInfo> {
    let info = url.into_connection_info().map_err(|error| {
        anyhow!("{error}; characters such as / and # in a password must be percent-encoded")
    })?;
    ensure!(
        !matches!(info.addr(), ConnectionAddr::TcpTls { insecure: true, .. }),
        "#insecure is not supported; give the certificate's authority with `redis_ca`"
    );
    Ok(info)
}

impl FromStr for RedisUrl {
    type Err = Error;

    fn from_str(url: &str) -> Result<Self> {
        let url = url.trim();
        ensure!(!url.is_empty(), "it is empty");
        match url.split_once("://") {
            // Part of the password would be taken for the host, and so be logged and looked up.
            Some((scheme, rest)) if scheme != "unix" && has_stray_credentials(rest) => {
                bail!("characters such as /, ? and # in a password must be percent-encoded")
            }
            Some(("redis" | "rediss" | "valkey" | "valkeys" | "unix", _)) => Ok(Self {
                info: parse_plain(url)?,
                sentinels: None,
            }),
            Some(("redis+sentinel", rest)) => Self::parse_sentinel("redis", rest),
            Some(("rediss+sentinel", rest)) => Self::parse_sentinel("rediss", rest),
            _ => bail!(
                "it must start with redis://, rediss://, unix://, redis+sentinel:// or rediss+sentinel://"
            ),
        }
    }
}

/// Where the URL points, without its credentials.
impl fmt::Display for RedisUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(Sentinels {
            addresses,
            primary_name,
        }) = &self.sentinels
        else {
            return self.info.addr().fmt(formatter);
        };
        let addresses: Vec<_> = addresses.iter().map(ToString::to_string).collect();
        write!(
            formatter,
            "{primary_name} through Sentinel {}",
            addresses.join(",")
        )
    }
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_sentinel_url_has_many_hosts_and_the_credentials_of_the_primary() {
        let url: RedisUrl = "redis+sentinel://app:p%40ss@one,two:7,[::1]/main/3"
            .parse()
            .unwrap();

        assert_eq!(
            url.to_string(),
            "main through Sentinel one:26379,two:7,::1:26379"
        );
        let settings = url.info.redis_settings();
        assert_eq!(
            (settings.username(), settings.password(), settings.db()),
            (Some("app"), Some("p@ss"), 3)
        );
    }

    #[test]
    fn a_bad_url_is_refused_without_being_quoted() {
        for url in [
            "",
            "hunter2",
            "http://:hunter2@host",
            "redis://:hunter2/@host",
            "redis+sentinel://:hunter2@host",
        ] {
            let error = url.parse::<RedisUrl>().err().unwrap();
            assert!(!format!("{error:#}").contains("hunter2"), "{error:#}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_password_survives_percent_encoding(password in ".{1,20}", sentinel: bool) {
            let encoded = utf8_percent_encode(&password, NON_ALPHANUMERIC);
            let text = match sentinel {
                true => format!("redis+sentinel://:{encoded}@one,two/main"),
                false => format!("redis://:{encoded}@one"),
            };

            let url: RedisUrl = text.parse().unwrap();

            prop_assert_eq!(url.info.redis_settings().password(), Some(&*password));
        }

        #[test]
        fn a_password_that_was_not_encoded_is_still_never_shown(
            text in r"rediss?(\+sentinel)?://(app)?:[0-9:/@,#?%\[\]]{0,3}hunter2[0-9:/@,#?%]{0,3}@one(,two)?(/main)?(/3)?",
        ) {
            let shown = text.parse::<RedisUrl>().map_or_else(|error| format!("{error:#}"), |url| url.to_string());

            prop_assert!(!shown.contains("hunter2"), "{shown}");
        }

        #[test]
        fn any_text_is_a_url_or_is_refused_with_a_cause(
            text in r"((rediss?(\+sentinel)?|unix)://)?([:/@,#?%=&\[\]]|[a-z0-9]{1,3}|.){0,12}",
        ) {
            let shown = text.parse::<RedisUrl>().map_or_else(|error| error.to_string(), |url| url.to_string());

            prop_assert!(!shown.is_empty());
        }
    }
}
