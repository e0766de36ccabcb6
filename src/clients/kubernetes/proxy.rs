//! Chooses the proxy for the API server. The rules are those of `kubectl`, which differ from kube's and from curl's.

use std::collections::BTreeMap;
use std::net::IpAddr;

use http::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use ipnet::IpNet;

use crate::config::Problem;

/// `proxy_url` comes from the kubeconfig. It is used regardless of `no_proxy`.
pub fn choose(
    server: &Uri,
    proxy_url: Option<&str>,
    environment: &BTreeMap<String, String>,
) -> Result<Option<Intercept>, Problem> {
    let variable = |name: &str| {
        let set = |name: String| environment.get(&name).filter(|it| !it.is_empty()).map(|it| (name, it.as_str()));
        set(name.to_uppercase()).or_else(|| set(name.into()))
    };
    let from_environment = || {
        let no_proxy = variable("no_proxy").map_or("", |(_, list)| list);
        variable(&format!("{}_proxy", server.scheme_str()?)).filter(|_| !is_exempt(server, no_proxy))
    };
    let named = proxy_url.filter(|url| !url.is_empty()).map(|url| ("The kubeconfig's proxy-url".to_owned(), url));
    let Some((source, url)) = named.or_else(from_environment) else { return Ok(None) };
    let proxy = Matcher::builder().all(url).build().intercept(server);
    // The error does not quote the URL, because it may hold a password.
    proxy
        .filter(|proxy| matches!(proxy.uri().scheme_str(), Some("http" | "https" | "socks5" | "socks5h")))
        .map(Some)
        .ok_or_else(|| Problem::new(source, "it is not a proxy's URL", "Begin it with http://, https:// or socks5://"))
}

fn is_exempt(server: &Uri, no_proxy: &str) -> bool {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']).to_lowercase();
    let port = server.port_u16().unwrap_or(if server.scheme_str() == Some("https") { 443 } else { 80 });
    let is_local = host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
    is_local || no_proxy.to_lowercase().split(',').any(|entry| covers(entry.trim(), &host, port))
}

/// Returns whether an entry of `no_proxy` matches the server. A domain matches its subdomains, and also itself unless
/// it begins with a dot.
fn covers(entry: &str, host: &str, port: u16) -> bool {
    let address = host.parse::<IpAddr>().ok();
    if let Ok(range) = entry.parse::<IpNet>() {
        return address.is_some_and(|address| range.contains(&address));
    }
    let is_bare_address = entry.parse::<IpAddr>().is_ok();
    let name = if is_bare_address { entry } else { entry.strip_suffix(&format!(":{port}")).unwrap_or(entry) };
    match address {
        _ if entry == "*" => true,
        Some(address) => name.trim_matches(['[', ']']).parse() == Ok(address),
        None => {
            let domain = name.strip_prefix("*.").or(name.strip_prefix('.')).unwrap_or(name);
            !domain.is_empty() && (host == name || host.ends_with(&format!(".{domain}")))
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn chosen(server: &str, proxy_url: Option<&str>, variables: &[(&str, &str)]) -> Result<Option<String>, Problem> {
        let environment = variables.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        Ok(choose(&server.parse().unwrap(), proxy_url, &environment)?.map(|proxy| proxy.uri().to_string()))
    }

    #[test]
    fn no_proxy_is_read_as_kubectl_reads_it() {
        let cases = [
            ("api.example.com:6443", "example.com", true),
            ("api.example.com:6443", ",other, *.EXAMPLE.com,", true),
            ("api.example.com:6443", "api.example.com:6443", true),
            ("api.example.com:6443", "api.example.com:443,ample.com,.api.example.com,,.", false),
            ("192.0.2.10:6443", "192.0.2.0/24", true),
            ("192.0.2.10:6443", "192.0.2.10:6443", true),
            ("192.0.2.10:6443", "*", true),
            ("192.0.2.10:6443", "192.0.2.1,2.10,192.0.2.10:443", false),
            ("[2001:db8::10]:6443", "2001:db8:0::10", true),
            ("[2001:db8::10]:6443", "[2001:db8::10]:6443", true),
            ("[2001:db8::10]:6443", "2001:db8::10:6443", false),
            ("localhost:6443", "", true),
            ("127.0.0.1:6443", "", true),
        ];
        for (server, list, is_direct) in cases {
            let proxy = chosen(&format!("https://{server}"), None, &[("https_proxy", "p:3128"), ("no_proxy", list)]);
            assert_eq!(proxy.unwrap().as_deref(), (!is_direct).then_some("http://p:3128/"), "{server} and {list}");
        }
    }

    #[test]
    fn the_kubeconfig_comes_first_and_then_the_variable_for_the_servers_scheme() {
        let all = [("HTTPS_PROXY", "http://upper"), ("https_proxy", "http://lower"), ("http_proxy", "http://plain")];
        assert_eq!(chosen("https://api", None, &all).unwrap().unwrap(), "http://upper/");
        assert_eq!(chosen("http://api", None, &all).unwrap().unwrap(), "http://plain/");
        assert_eq!(chosen("https://api", None, &all[2..]), Ok(None));
        let named = chosen("https://api", Some("socks5://own:1080"), &[all[0], ("NO_PROXY", "*")]);
        assert_eq!(named.unwrap().unwrap(), "socks5://own:1080/");
    }

    #[test]
    fn a_bad_proxy_is_named_without_its_password() {
        let problem = chosen("https://api", None, &[("https_proxy", "ftp://u:secret@p")]).unwrap_err().to_string();
        assert!(problem.starts_with("https_proxy: ") && !problem.contains("secret"), "{problem}");
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_malformed_entry_does_not_hide_the_one_that_names_the_server(noise in r"[a-z0-9é*.,:/ \[\]]{0,24}") {
            let list = format!("{noise},api.example.com");
            prop_assert!(is_exempt(&Uri::from_static("https://api.example.com"), &list));
        }
    }
}
