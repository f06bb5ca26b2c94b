# The refusals of the local page.
This address lacks the right token: 这个地址缺少正确的令牌
Open the whole address that seetune ui has printed. Its token changes with each start.:
  请打开 seetune ui 打印的完整地址。每次启动时，令牌都会更换。
seetune ui does not go by this host name: seetune ui 不接受这个主机名
Pages of other sites may not use this page: 其他网站的页面不能使用本页面
"If this is your own proxy, start seetune ui again with this option:": 如果这是你自己的代理，请加上这个选项重新启动 seetune ui：
This has more than {n} fields.: 字段超过了 {n} 个的上限。
